#include "common/text_reader.h"

#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include <utility>

#include "common/text.h"

namespace halfstep {
namespace {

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

TextReader::TextReader(Path path, gzFile_s* file)
    : path_(std::move(path)), file_(file, &gzclose), decoder_(path_) {}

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
  gzbuffer(opened, kBlockBytes / 2);
  return TextReader(file.path(), opened);
}

int64_t TextReader::bytes_read() const { return gzoffset(file_.get()); }

StatusOr<bool> TextReader::Read(std::string& text) {
  std::string block(kBlockBytes, '\0');
  const int count = gzread(file_.get(), block.data(), kBlockBytes);
  int error = Z_OK;
  gzerror(file_.get(), &error);
  if (error == Z_ERRNO) return Invalid("{}", Message(ErrnoError("cannot read " + path_.string())));
  if (error != Z_OK)
    return Invalid("{} is gzip that is {}", path_.string(),
                   error == Z_BUF_ERROR ? "cut short" : "damaged");
  block.resize(count);
  const size_t start = text.size();
  HS_RETURN_IF_ERROR(decoder_.Decode(block, /*last=*/count == 0, text));
  return count > 0 || text.size() > start;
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
