#include "worker/engine/generate/bleu.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <cmath>
#include <map>

namespace halfstep {
namespace {

bool IsDigit(char letter) { return absl::ascii_isdigit(static_cast<unsigned char>(letter)); }
bool IsStop(char letter) { return letter == '.' || letter == ','; }

// Puts spaces around one of each two neighbours that `matches` accepts, from left to right. As with
// a regular expression, a character takes part in one match at most.
std::string SetApart(const std::string& text, bool (*matches)(char first, char second),
                     size_t which) {
  std::string out;
  for (size_t i = 0; i < text.size(); ++i) {
    if (i + 1 == text.size() || !matches(text[i], text[i + 1])) {
      out += text[i];
      continue;
    }
    out += which == 0 ? std::string{' ', text[i], ' ', text[i + 1]}
                      : std::string{text[i], ' ', text[i + 1], ' '};
    ++i;
  }
  return out;
}

// What Python's str.split takes for white space.
std::string WithPlainSpaces(const std::string& text) {
  static const auto* const kSpaces = [] {
    auto* spaces = new std::vector<std::pair<std::string, std::string>>;
    for (const char* space :
         {"\t", "\n", "\v", "\f", "\r", "\x1c", "\x1d", "\x1e", "\x1f", "\xc2\x85", "\u00a0",
          "\u1680", "\u2028", "\u2029", "\u202f", "\u205f", "\u3000"})
      spaces->emplace_back(space, " ");
    for (int last = 0x80; last <= 0x8a; ++last)
      spaces->emplace_back(std::string("\xe2\x80") + static_cast<char>(last), " ");
    return spaces;
  }();
  return absl::StrReplaceAll(text, *kSpaces);
}

}  // namespace

std::vector<std::string> SplitForBleu(std::string_view line) {
  std::string text(line);
  absl::StripTrailingAsciiWhitespace(&text);
  // One after the other, so that "&amp;lt;" becomes "<".
  for (const auto& [from, to] : {std::pair("<skipped>", ""),
                                 {"-\n", ""},
                                 {"&quot;", "\""},
                                 {"&amp;", "&"},
                                 {"&lt;", "<"},
                                 {"&gt;", ">"}})
    absl::StrReplaceAll({{from, to}}, &text);
  std::string spaced = " ";
  for (const char letter : text) {
    const bool stands_alone = absl::ascii_ispunct(static_cast<unsigned char>(letter)) &&
                              !IsStop(letter) && letter != '-' && letter != '\'';
    spaced += stands_alone ? std::string{' ', letter, ' '} : std::string{letter};
  }
  spaced = SetApart(
      spaced + " ", [](char first, char second) { return !IsDigit(first) && IsStop(second); }, 1);
  spaced = SetApart(
      spaced, [](char first, char second) { return IsStop(first) && !IsDigit(second); }, 0);
  spaced =
      SetApart(spaced, [](char first, char second) { return IsDigit(first) && second == '-'; }, 1);
  return absl::StrSplit(WithPlainSpaces(spaced), ' ', absl::SkipEmpty());
}

void CountNgrams(std::span<const std::string> hypothesis, std::span<const std::string> reference,
                 NgramCounts& counts) {
  counts.reference_length += std::ssize(reference);
  for (int order = 0; order < kLongestNgram; ++order) {
    const auto ngram = [&](std::span<const std::string> words, int64_t first) {
      return std::vector<std::string_view>(words.begin() + first,
                                           words.begin() + first + order + 1);
    };
    std::map<std::vector<std::string_view>, int64_t> unused;
    for (int64_t first = 0; first + order < std::ssize(reference); ++first)
      ++unused[ngram(reference, first)];
    for (int64_t first = 0; first + order < std::ssize(hypothesis); ++first) {
      ++counts.totals[order];
      if (unused[ngram(hypothesis, first)]-- > 0) ++counts.matches[order];
    }
  }
}

double Bleu(const NgramCounts& counts) {
  if (counts.totals[kLongestNgram - 1] == 0 || counts.matches[0] == 0) return 0;
  double logarithms = 0;
  double stand_in = 1;  // For an order with no match: a half, then a quarter, and so on.
  for (int order = 0; order < kLongestNgram; ++order) {
    if (counts.matches[order] == 0) stand_in /= 2;
    const double matches =
        counts.matches[order] == 0 ? stand_in : static_cast<double>(counts.matches[order]);
    logarithms += std::log(matches / static_cast<double>(counts.totals[order]));
  }
  const double shortfall =
      1 - static_cast<double>(counts.reference_length) / static_cast<double>(counts.totals[0]);
  return 100 * std::exp(std::min(0.0, shortfall) + logarithms / kLongestNgram);
}

}  // namespace halfstep
