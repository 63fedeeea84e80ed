#include "common/text_reader.h"

#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <utility>

#include "common/text.h"

namespace halfstep {
namespace {

using std::string_view_literals::operator""sv;

constexpr unsigned kReadBytes = 128 << 10;

void AppendCharacter(uint32_t code, std::string& text) {
  const int more = (code >= 0x80 ? 1 : 0) + (code >= 0x800 ? 1 : 0) + (code >= 0x10000 ? 1 : 0);
  text += static_cast<char>(more == 0 ? code : (0xff80U >> more) | code >> (6 * more));
  for (int i = more - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> (6 * i) & 0x3f));
}

}  // namespace

bool NeedsDecoding(std::string_view head) {
  return head.starts_with("\x1f\x8b") || head.starts_with("\xff\xfe") ||
         head.starts_with("\xfe\xff");
}

bool IsLfsPointer(std::string_view head) {
  return head.starts_with("version https://git-lfs.github.com/");
}

Status CheckIsText(const Path& path, std::string_view head) {
  if (IsLfsPointer(head))
    return Invalid("{} is a Git LFS pointer; fetch the file with `git lfs pull`", path.string());
  constexpr std::array kOthers = {
      std::pair("\x28\xb5\x2f\xfd"sv, "compressed with zstd; unpack it, or use gzip"),
      std::pair("\xfd\x37zXZ\0"sv, "compressed with xz; unpack it, or use gzip"),
      std::pair("PK\3\4"sv, "a zip archive; unpack it"),
      std::pair("PAR1\x15"sv, "a Parquet table; export it as JSON Lines"),
      std::pair("\xff\xfe\0\0"sv, "UTF-32; save it as UTF-8"),
      std::pair("\0\0\xfe\xff"sv, "UTF-32; save it as UTF-8")};
  for (const auto& [magic, what] : kOthers) {
    if (head.starts_with(magic)) return Invalid("{} is {}", path.string(), what);
  }
  return OkStatus();
}

TextReader::TextReader(Path path, gzFile_s* file) : path_(std::move(path)), file_(file, &gzclose) {}

StatusOr<TextReader> TextReader::Open(const Path& path) {
  const StatusOr<File> file = File::OpenToRead(path);
  if (!file.ok()) return Invalid("{}", Message(file.status()));
  const int descriptor = fcntl(file->descriptor(), F_DUPFD_CLOEXEC, 0);
  gzFile opened = gzdopen(descriptor, "rb");  // It passes other files through.
  if (opened == nullptr) {
    close(descriptor);
    return Invalid("cannot open {}", path.string());
  }
  gzbuffer(opened, kReadBytes / 2);
  return TextReader(path, opened);
}

int64_t TextReader::bytes_read() const { return gzoffset(file_.get()); }

Status TextReader::ChooseEncoding() {
  HS_RETURN_IF_ERROR(CheckIsText(path_, raw_));
  encoding_ = raw_.starts_with("\xff\xfe")   ? Encoding::kLittleEndian
              : raw_.starts_with("\xfe\xff") ? Encoding::kBigEndian
                                             : Encoding::kUtf8;
  raw_.erase(0, encoding_ != Encoding::kUtf8       ? 2
                : raw_.starts_with(kByteOrderMark) ? kByteOrderMark.size()
                                                   : 0);
  return OkStatus();
}

Status TextReader::Decode(bool ended, std::string& text) {
  if (encoding_ == Encoding::kUtf8) {
    text += raw_;
    raw_.clear();
    return OkStatus();
  }
  const auto unit = [&](size_t at) -> uint32_t {
    const size_t low = encoding_ == Encoding::kLittleEndian ? 0 : 1;
    return static_cast<unsigned char>(raw_[at + low]) |
           static_cast<unsigned char>(raw_[at + 1 - low]) << 8;
  };
  size_t at = 0;
  for (; at + 2 <= raw_.size(); at += 2) {
    uint32_t code = unit(at);
    if (code >= 0xd800 && code < 0xe000) {
      if (at + 4 > raw_.size()) break;
      if (code >= 0xdc00 || (unit(at + 2) & 0xfc00) != 0xdc00)
        return Invalid("{} is UTF-16 with half of a character in it", path_.string());
      at += 2;
      code = 0x10000 + ((code & 0x3ff) << 10 | (unit(at) & 0x3ff));
    }
    AppendCharacter(code, text);
  }
  raw_.erase(0, at);
  return ended && !raw_.empty()
             ? Invalid("{} is UTF-16 that ends within a character", path_.string())
             : OkStatus();
}

StatusOr<bool> TextReader::Read(std::string& text) {
  const size_t held = raw_.size();
  raw_.resize(held + kReadBytes);
  const int count = gzread(file_.get(), raw_.data() + held, kReadBytes);
  int error = Z_OK;
  gzerror(file_.get(), &error);
  if (error == Z_ERRNO) return Invalid("{}", Message(ErrnoError("cannot read " + path_.string())));
  if (error != Z_OK)
    return Invalid("{} is gzip that is {}", path_.string(),
                   error == Z_BUF_ERROR ? "cut short" : "damaged");
  raw_.resize(held + count);
  if (encoding_ == Encoding::kUnknown) HS_RETURN_IF_ERROR(ChooseEncoding());

  const size_t start = text.size();
  if (std::exchange(held_return_, false)) text += '\r';
  HS_RETURN_IF_ERROR(Decode(count == 0, text));
  size_t kept = std::min(text.size(), text.find('\r', start));
  for (size_t i = kept; i < text.size(); ++i) {
    held_return_ = count > 0 && text[i] == '\r' && i + 1 == text.size();
    if (!held_return_ && (text[i] != '\r' || text[i + 1] != '\n')) text[kept++] = text[i];
  }
  text.resize(kept);
  return count > 0 || kept > start;
}

StatusOr<std::optional<std::string_view>> TextReader::ReadLine() {
  size_t end = lines_.find('\n', line_start_);
  while (end == std::string::npos && lines_.size() - line_start_ <= kMaxLineBytes) {
    lines_.erase(0, std::exchange(line_start_, 0));
    const size_t searched = lines_.size();
    HS_ASSIGN_OR_RETURN(const bool more, Read(lines_));
    if (!more && lines_.empty()) return std::nullopt;
    if (!more) lines_ += '\n';
    end = lines_.find('\n', searched);
  }
  ++lines_read_;
  if (end - line_start_ > kMaxLineBytes)
    return Invalid("{} line {} is longer than the limit of {}; split it into several lines",
                   path_.string(), lines_read_, FormatBytes(kMaxLineBytes));
  const size_t start = std::exchange(line_start_, end + 1);
  return std::string_view(lines_).substr(start, end - start);
}

StatusOr<std::string> ReadText(const Path& path, int64_t limit_bytes) {
  HS_ASSIGN_OR_RETURN(TextReader reader, TextReader::Open(path));
  std::string text;
  for (bool more = true; more;) {
    HS_ASSIGN_OR_RETURN(more, reader.Read(text));
    if (std::ssize(text) > limit_bytes)
      return Invalid("{} is larger than the limit of {}", path.string(),
                     FormatBytes(static_cast<double>(limit_bytes)));
  }
  return text;
}

}  // namespace halfstep
