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

TEST(TextDecoder, GivesTheSameTextWhereverABlockEnds) {
  const std::string joined = "\ufeff\ufeffa\r\n\ufeffb\ufeff\r\r\n\ufeff\ufeff\n\ufefe\r";
  const std::string clean = "a\nb\ufeff\r\n\n\ufefe\r";
  // The first block has the first line end, which settles what a CR is.
  for (size_t cut = joined.find('\n') + 1; cut <= joined.size(); ++cut) {
    TextDecoder decoder("joined");
    std::string text;
    testing::Must(decoder.Decode(joined.substr(0, cut), /*last=*/false, text));
    testing::Must(decoder.Decode(joined.substr(cut), /*last=*/true, text));
    EXPECT_EQ(text, clean) << cut;
    EXPECT_TRUE(decoder.irregular());
  }
}

TEST(TextDecoder, ACrEndsALineOnlyInATextWithNoLf) {
  EXPECT_EQ(testing::Must(DecodeText("a\r\rb\r", "old")), "a\n\nb\n");
  EXPECT_EQ(testing::Must(DecodeText(AsUtf16(u"\u010a\r\ufeffb"), "wide")), "\u010a\nb");
  EXPECT_EQ(testing::Must(DecodeText("1%\r2%\n", "log")), "1%\r2%\n");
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
