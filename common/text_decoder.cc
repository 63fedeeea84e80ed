#include "common/text_decoder.h"

#include <absl/strings/str_replace.h>
#include <iconv.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "common/files.h"
#include "common/text.h"

namespace halfstep {
namespace {

using std::string_view_literals::operator""sv;

// Returns how many bytes at the end of `text` may be the start of a CRLF or of a byte order mark.
size_t UnfinishedBytes(std::string_view text) {
  for (const std::string_view start :
       {"\r"sv, kByteOrderMark.substr(0, 1), kByteOrderMark.substr(0, 2)}) {
    if (text.ends_with(start)) return start.size();
  }
  return 0;
}

}  // namespace

bool EndsLinesInCr(std::string_view head) {
  return head.find('\n') == std::string_view::npos && head.find('\r') != std::string_view::npos;
}

bool IsUtf16(std::string_view head) {
  return head.starts_with("\xff\xfe") || head.starts_with("\xfe\xff");
}

bool IsLfsPointer(std::string_view head) {
  return head.starts_with("version https://git-lfs.github.com/");
}

Status CheckIsText(std::string_view name, std::string_view head) {
  if (IsLfsPointer(head))
    return Invalid("{} is a Git LFS pointer; fetch the file with `git lfs pull`", name);
  constexpr std::array kOthers = {std::pair("\x28\xb5\x2f\xfd"sv, "compressed with zstd"),
                                  std::pair("\xfd\x37zXZ\0"sv, "compressed with xz"),
                                  std::pair("PK\3\4"sv, "a zip archive"),
                                  std::pair("PAR1\x15"sv, "a Parquet table")};
  for (const auto& [magic, what] : kOthers) {
    if (head.starts_with(magic)) return AsUnsupported(Invalid("{} is {}", name, what));
  }
  if (head.starts_with("\xff\xfe\0\0"sv) || head.starts_with("\0\0\xfe\xff"sv))
    return Invalid("{} is UTF-32; save it as UTF-8", name);
  return OkStatus();
}

TextDecoder::TextDecoder(std::string name)
    : name_(std::move(name)), from_utf16_(nullptr, &iconv_close) {}

Status TextDecoder::ChooseEncoding(std::string_view head) {
  HS_RETURN_IF_ERROR(CheckIsText(name_, head));
  if (!IsUtf16(head)) {
    if (head.starts_with(kByteOrderMark)) raw_.erase(0, kByteOrderMark.size());
    return OkStatus();
  }
  iconv_t converter = iconv_open("UTF-8", "UTF-16");  // The mark gives it the byte order.
  if (reinterpret_cast<intptr_t>(converter) == -1)
    return Invalid("{}", Message(ErrnoError("cannot convert the UTF-16 of " + name_)));
  from_utf16_.reset(converter);
  return OkStatus();
}

Status TextDecoder::ConvertToUtf8(bool last) {
  if (from_utf16_ == nullptr) {
    utf8_ += raw_;
    raw_.clear();
    return OkStatus();
  }
  char* in = raw_.data();
  size_t in_left = raw_.size();
  size_t out_left = in_left / 2 * 3;  // Two bytes of UTF-16 give at most three of UTF-8.
  utf8_.resize(utf8_.size() + out_left);
  char* out = utf8_.data() + utf8_.size() - out_left;
  if (iconv(from_utf16_.get(), &in, &in_left, &out, &out_left) == SIZE_MAX && errno == EILSEQ)
    return Invalid("{} is UTF-16 with half of a character in it", name_);
  utf8_.resize(utf8_.size() - out_left);
  raw_.erase(0, raw_.size() - in_left);
  return last && !raw_.empty() ? Invalid("{} is UTF-16 that ends within a character", name_)
                               : OkStatus();
}

void TextDecoder::AppendWithoutMarks(std::string_view lines, std::string& text) {
  while (!lines.empty()) {
    if (at_line_start_ && lines.starts_with(kByteOrderMark)) {
      marks_after_start_ = true;
      lines.remove_prefix(kByteOrderMark.size());
      continue;
    }
    const std::string_view kept = lines.substr(0, lines.find(kByteOrderMark, 1));
    text += kept;
    at_line_start_ = kept.ends_with('\n');
    lines.remove_prefix(kept.size());
  }
}

Status TextDecoder::Decode(std::string_view block, bool last, std::string& text) {
  const bool first = !std::exchange(started_, true);
  raw_ += block;
  if (first) HS_RETURN_IF_ERROR(ChooseEncoding(block));
  HS_RETURN_IF_ERROR(ConvertToUtf8(last));
  if (first) ends_lines_in_cr_ = EndsLinesInCr(utf8_);

  const size_t finished = utf8_.size() - (last ? 0 : UnfinishedBytes(utf8_));
  std::string lines = absl::StrReplaceAll({utf8_.data(), finished}, {{"\r\n", "\n"}});
  utf8_.erase(0, finished);
  if (ends_lines_in_cr_) std::ranges::replace(lines, '\r', '\n');
  AppendWithoutMarks(lines, text);
  return OkStatus();
}

StatusOr<std::string> DecodeText(std::string_view bytes, std::string name) {
  std::string text;
  HS_RETURN_IF_ERROR(TextDecoder(std::move(name)).Decode(bytes, /*last=*/true, text));
  return text;
}

}  // namespace halfstep
