#include "common/text_reader.h"

#include <fcntl.h>
#include <iconv.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "common/text.h"

namespace halfstep {
namespace {

using std::string_view_literals::operator""sv;

constexpr unsigned kReadBytes = 128 << 10;

StatusOr<std::string> ReadToEnd(TextReader reader, int64_t limit_bytes) {
  std::string text;
  for (bool more = true; more;) {
    HS_ASSIGN_OR_RETURN(more, reader.Read(text));
    if (std::ssize(text) > limit_bytes)
      return Invalid("{} is larger than the limit of {}", reader.path().string(),
                     FormatBytes(static_cast<double>(limit_bytes)));
  }
  return text;
}

}  // namespace

bool IsUtf16(std::string_view head) {
  return head.starts_with("\xff\xfe") || head.starts_with("\xfe\xff");
}

bool NeedsDecoding(std::string_view head) { return head.starts_with("\x1f\x8b") || IsUtf16(head); }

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

TextReader::TextReader(Path path, gzFile_s* file)
    : path_(std::move(path)), file_(file, &gzclose), from_utf16_(nullptr, &iconv_close) {}

StatusOr<TextReader> TextReader::Open(const Path& path) {
  const StatusOr<File> file = File::OpenToRead(path);
  if (!file.ok()) return Invalid("{}", Message(file.status()));
  return Open(*file);
}

StatusOr<TextReader> TextReader::Open(const File& file) {
  const int descriptor = fcntl(file.descriptor(), F_DUPFD_CLOEXEC, 0);
  gzFile opened = gzdopen(descriptor, "rb");  // It passes other files through.
  if (opened == nullptr) {
    close(descriptor);
    return Invalid("cannot open {}", file.path().string());
  }
  gzbuffer(opened, kReadBytes / 2);
  return TextReader(file.path(), opened);
}

int64_t TextReader::bytes_read() const { return gzoffset(file_.get()); }

Status TextReader::ChooseEncoding() {
  HS_RETURN_IF_ERROR(CheckIsText(path_, raw_));
  encoding_chosen_ = true;
  if (!IsUtf16(raw_)) {
    raw_ = std::string(WithoutByteOrderMark(raw_));
    return OkStatus();
  }
  iconv_t converter = iconv_open("UTF-8", "UTF-16");  // The mark gives it the byte order.
  if (reinterpret_cast<intptr_t>(converter) == -1)
    return Invalid("{}", Message(ErrnoError("cannot convert the UTF-16 of " + path_.string())));
  from_utf16_.reset(converter);
  return OkStatus();
}

Status TextReader::Decode(bool ended, std::string& text) {
  if (from_utf16_ == nullptr) {
    text += raw_;
    raw_.clear();
    return OkStatus();
  }
  char* in = raw_.data();
  size_t in_left = raw_.size();
  size_t out_left = in_left / 2 * 3;  // Two bytes of UTF-16 give at most three of UTF-8.
  text.resize(text.size() + out_left);
  char* out = text.data() + text.size() - out_left;
  if (iconv(from_utf16_.get(), &in, &in_left, &out, &out_left) == SIZE_MAX && errno == EILSEQ)
    return Invalid("{} is UTF-16 with half of a character in it", path_.string());
  text.resize(text.size() - out_left);
  raw_.erase(0, raw_.size() - in_left);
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
  if (!encoding_chosen_) HS_RETURN_IF_ERROR(ChooseEncoding());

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
  return ReadToEnd(std::move(reader), limit_bytes);
}

StatusOr<std::string> ReadTextOrPipe(const Path& path, int64_t limit_bytes) {
  HS_ASSIGN_OR_RETURN(const File file, File::OpenFileOrPipe(path));
  HS_ASSIGN_OR_RETURN(TextReader reader, TextReader::Open(file));
  return ReadToEnd(std::move(reader), limit_bytes);
}

}  // namespace halfstep
