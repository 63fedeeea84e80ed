#pragma once

#include <memory>
#include <optional>
#include <string>

#include "common/files.h"
#include "common/text_decoder.h"

struct gzFile_s;  // NOLINT(readability-identifier-naming): zlib's

namespace halfstep {

// Reads a text file, gzipped or not, a block at a time, and decodes it as TextDecoder does. Every
// error is kInvalidArgument.
class TextReader {
 public:
  static constexpr unsigned kBlockBytes = 128 << 10;
  static constexpr size_t kMaxLineBytes = 16 << 20;

  // Opens the regular file at `path`.
  static StatusOr<TextReader> Open(const Path& path);
  // Reads from `file`, which may be a pipe, and may be closed once this returns.
  static StatusOr<TextReader> Open(const File& file);

  const Path& path() const { return path_; }
  // Returns how many bytes of the file have been read, before decompression and decoding.
  int64_t bytes_read() const;
  // Returns whether the text so far was irregular, as TextDecoder::irregular has it.
  bool irregular() const { return decoder_.irregular(); }

  // Appends the next block to `text`. Returns false at the end of the file.
  StatusOr<bool> Read(std::string& text);
  // Returns the next line without its newline, or nullopt at the end of the file. The view is valid
  // until the next call. Do not mix ReadLine with Read.
  StatusOr<std::optional<std::string_view>> ReadLine();

 private:
  TextReader(Path path, gzFile_s* file);

  Path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
  TextDecoder decoder_;
  std::string lines_;
  size_t line_start_ = 0;
  int64_t lines_read_ = 0;
};

// Returns the decoded text of the regular file at `path`, and refuses more than `limit_bytes`.
StatusOr<std::string> ReadText(const Path& path, int64_t limit_bytes);
// Returns the decoded text of the file or pipe at `path`, and refuses more than `limit_bytes`. A
// pipe can block for ever, so use this only for a path from the command line, never from a job.
StatusOr<std::string> ReadTextOrPipe(const Path& path, int64_t limit_bytes);

}  // namespace halfstep
