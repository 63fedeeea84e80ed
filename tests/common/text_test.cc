#include "common/text.h"

#include "common/process/credentials.h"
#include "common/text_reader.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace halfstep {
namespace {

std::string AsUtf16(std::u16string_view units) {
  std::string bytes = "\xff\xfe";
  for (const char16_t unit : units)
    bytes += {static_cast<char>(unit), static_cast<char>(unit >> 8)};
  return bytes;
}

TEST(Utf8, EndsAtOverlongFormsSurrogatesAndCutCharacters) {
  for (const char* broken : {"\xc0\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80", "\xe2\x82", "\x80"})
    EXPECT_EQ(Utf8Prefix(std::string("a\u00e9\U0001f680") + broken), 7) << Printable(broken);
}

TEST(Utf8, PrintableEscapesControlsLineSeparatorsAndBrokenBytes) {
  EXPECT_EQ(Printable("\u00e9\n\x7f\xc2\x85\xe2\x80\xa8\xff."),
            "\u00e9\\x0a\\x7f\\xc2\\x85\\xe2\\x80\\xa8\\xff.");
}

TEST(Utf16, HalfOfASurrogatePairIsRefused) {
  const testing::TemporaryFolder folder;
  for (const char16_t half : {char16_t{0xd83d}, char16_t{0xde80}}) {
    const Path path = folder.Write("half.txt", AsUtf16(std::u16string{u'a', half, u'b'}));
    EXPECT_THAT(ReadText(path, 100), testing::IsRefusedWith("half of a character"));
  }
}

TEST(Utf16, ATokenFileFromPowerShellIsRead) {
  const testing::TemporaryFolder folder;
  const Path path = folder.Write("token", AsUtf16(u"# \u20ac\r\n0123456789abcdef\r\n"));
  EXPECT_THAT(testing::Must(ReadTokens(path)), ::testing::ElementsAre("0123456789abcdef"));
}

}  // namespace
}  // namespace halfstep
