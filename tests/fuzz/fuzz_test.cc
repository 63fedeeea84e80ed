// A seeded run of every target, without coverage to guide it. scripts/soak has that.

#include <gtest/gtest.h>

#include <array>
#include <random>

#include "tests/fuzz/targets.h"
#include "tests/support/seeds.h"

namespace halfstep::fuzz {
namespace {

void Mutate(std::string& text, std::mt19937_64& random) {
  constexpr std::array kWords = {"-1",   "0",      "1e999", "9223372036854775807",
                                 "null", ".nan",   "true",  "[",
                                 "{",    "}",      "\"",    ": ",
                                 ",",    "\n",     "*n",    "\xff",
                                 "../",  "\\u0000"};
  const size_t at = random() % (text.size() + 1);
  const size_t length = 1 + random() % 8;
  const size_t digits = std::min(text.find_first_of("0123456789", at), text.size());
  const std::string word = kWords[random() % kWords.size()];
  switch (random() % 6) {
    case 0:
      text.replace(at, 1, 1, static_cast<char>(random()));
      break;
    case 1:
      text.erase(at, length);
      break;
    case 2:
      text.insert(at, text.substr(random() % (text.size() + 1), 4 * length));
      break;
    case 3:
      text.insert(at, word);
      break;
    case 4:
      text.replace(digits, text.find_first_not_of("0123456789", digits) - digits, word);
      break;
    default:
      text.replace(digits, 1, 1, static_cast<char>('0' + random() % 10));
  }
}

class Fuzz : public ::testing::TestWithParam<Target> {};

TEST_P(Fuzz, DamagedInputIsRefusedOrSound) {
  const Target& target = GetParam();
  const std::vector<std::string> examples = target.examples();
  for (const std::string& example : examples) ASSERT_TRUE(target.run(example)) << example;
  int64_t accepted = 0;
  const int64_t seeds = testing::Setting("HALFSTEP_SEEDS", 3000);
  for (int64_t seed = 0; seed < seeds; ++seed) {
    std::mt19937_64 random(seed);
    std::string input = examples[random() % examples.size()];
    for (uint64_t changes = 1 << (random() % 5); changes > 0; --changes) Mutate(input, random);
    ASSERT_NO_THROW(accepted += target.run(input) ? 1 : 0) << "seed " << seed << ": " << input;
  }
  EXPECT_GT(accepted, 0);
  EXPECT_LT(accepted, seeds);
}

INSTANTIATE_TEST_SUITE_P(Targets, Fuzz, ::testing::ValuesIn(Targets().begin(), Targets().end()),
                         [](const auto& row) { return row.param.name; });

}  // namespace
}  // namespace halfstep::fuzz
