#include <set>

#include "tests/support/files.h"
#include "tests/support/status.h"
#include "worker/data/text_windows.h"

namespace halfstep::testing {
namespace {

class TextWindows : public ::testing::Test {
 protected:
  StatusOr<std::unique_ptr<Dataset>> Open(std::vector<std::string> patterns, int64_t length,
                                          int64_t vocabulary = 256) {
    return OpenTextWindows(
        {"data.train", {folder_.path()}, std::move(patterns), length, vocabulary});
  }

  // Every window's tokens, a bar, then every window's targets.
  static std::string Dump(const Dataset& data) {
    HostBatch batch;
    for (int64_t i = 0; i < data.size(); ++i) Must(data.Append(i, 0, batch));
    return std::string(batch.tokens.begin(), batch.tokens.end()) + "|" +
           std::string(batch.targets.begin(), batch.targets.end());
  }

  TemporaryFolder folder_;
};

TEST_F(TextWindows, FilesAndGlobsJoinIntoOneStreamOfWholeWindows) {
  folder_.Write("[x]/part-b.txt", "e");
  folder_.Write("[x]/part-a.txt", "abcd");
  folder_.Write("last[1].txt", "fghi");
  EXPECT_EQ(Dump(*Must(Open({"[x]/part-*.txt", "last[1].txt"}, 3))), "abcdef|bcdefg");
  EXPECT_EQ(Dump(*Must(Open({"[x]/part-a.txt"}, 3))), "abc|bcd");
}

TEST_F(TextWindows, AFileFromWindowsGivesTheSameSamples) {
  std::string plain = "a lone \r stays\n";
  std::string windows =
      "\xef\xbb\xbf"
      "a lone \r stays\r\n";
  // Lines of three bytes put a CRLF across some of the index's block boundaries.
  for (int line = 0; line < 40'000; ++line) {
    const char letter = static_cast<char>('a' + line % 26);
    plain += {letter, '\n'};
    windows += {letter, '\r', '\n'};
  }
  const auto expected = Must(Open({folder_.Write("plain.txt", plain)}, 101));
  const auto actual = Must(Open({folder_.Write("windows.txt", windows)}, 101));
  EXPECT_TRUE(Dump(*actual) == Dump(*expected));
  EXPECT_EQ(actual->fingerprint(), expected->fingerprint());
  EXPECT_NE(Must(Open({folder_.Write("other.txt", plain + "!")}, 101))->fingerprint(),
            expected->fingerprint());
}

TEST_F(TextWindows, NamesTheKeyTheFileAndTheCause) {
  for (const auto& [content, fault] : std::vector<std::pair<std::string, std::string>>{
           {"", "is empty"},
           {"\xef\xbb\xbf", "is empty"},
           {"four", "shorter than one window"},
           {"\x1f\x8b\x08 packed", "is compressed"},
           {"\xff\xfew i d e", "is UTF-16"},
           {"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"},
           {"caf\xc3\xa9 au lait", "the byte 195 at offset 3"}}) {
    EXPECT_THAT(Open({folder_.Write("t.txt", content)}, 4, 128), IsRefusedWith(fault));
  }
  EXPECT_THAT(Open({"missing.txt"}, 4), IsRefusedWith("data.train: cannot open"));
  EXPECT_THAT(Open({"*.missing"}, 4), IsRefusedWith("no file matches"));
  EXPECT_THAT(Open({"."}, 4), IsRefusedWith("is a folder"));
}

TEST_F(TextWindows, AFileThatShrinksUnderAJobIsAnErrorAndNotACrash) {
  const auto data = Must(Open({folder_.Write("t.txt", std::string(100'000, 'a'))}, 10));
  folder_.Write("t.txt", "a");
  HostBatch batch;
  EXPECT_THAT(data->Append(data->size() - 1, 0, batch),
              IsRefusedWith("was changed while the job was reading it"));
}

TEST(SampleStream, EveryEpochHasEachSampleOnceInANewOrder) {
  const auto epoch = [](uint64_t seed, int64_t number) {
    std::vector<int64_t> samples(50);
    for (int64_t i = 0; i < 50; ++i) samples[i] = SampleStream(seed, 50).SampleAt(number * 50 + i);
    EXPECT_EQ(std::set(samples.begin(), samples.end()).size(), 50);
    return samples;
  };
  EXPECT_NE(epoch(1, 0), epoch(1, 1));
  EXPECT_NE(epoch(1, 0), epoch(2, 0));
}

}  // namespace
}  // namespace halfstep::testing
