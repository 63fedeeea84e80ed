#pragma once

#include <memory>
#include <optional>
#include <string>

#include "common/files.h"

struct gzFile_s;  // NOLINT(readability-identifier-naming): zlib's

namespace halfstep {

// Reads text as people save it, a block at a time: gzipped or not, in UTF-8 or UTF-16, with or
// without a byte order mark, with LF or CRLF. The output is always UTF-8 with LF, though bytes that
// are not valid UTF-8 pass through. Every error is kInvalidArgument.
class TextReader {
 public:
  static constexpr size_t kMaxLineBytes = 16 << 20;

  // Opens the regular file at `path`.
  static StatusOr<TextReader> Open(const Path& path);
  // Reads from `file`, which may be a pipe, and may be closed once this returns.
  static StatusOr<TextReader> Open(const File& file);

  const Path& path() const { return path_; }
  // Returns how many bytes of the file have been read, before decompression and decoding.
  int64_t bytes_read() const;

  // Appends the next block to `text`. Returns false at the end of the file.
  StatusOr<bool> Read(std::string& text);
  // Returns the next line without its newline, or nullopt at the end of the file. The view is valid
  // until the next call. Do not mix ReadLine with Read.
  StatusOr<std::optional<std::string_view>> ReadLine();

 private:
  TextReader(Path path, gzFile_s* file);
  // Acts on the byte order mark, if `raw_` starts with one.
  Status ChooseEncoding();
  // Moves whole characters from `raw_` to `text`.
  Status Decode(bool ended, std::string& text);

  Path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
  bool encoding_chosen_ = false;
  std::unique_ptr<void, int (*)(void*)> from_utf16_;  // An iconv_t; null for UTF-8.
  std::string raw_;
  bool held_return_ = false;  // A CR that an LF may follow.
  std::string lines_;
  size_t line_start_ = 0;
  int64_t lines_read_ = 0;
};

// Returns whether `head`, the start of a file, is a UTF-16 byte order mark.
bool IsUtf16(std::string_view head);
// Returns whether a file that starts with `head` is gzip or UTF-16, and so cannot be read in place.
bool NeedsDecoding(std::string_view head);
// Refuses the file at `path` if `head`, its start, shows a Git LFS pointer, an archive or a table.
Status CheckIsText(const Path& path, std::string_view head);
// Returns whether a file that starts with `head` is a Git LFS pointer.
bool IsLfsPointer(std::string_view head);

// Returns the decoded text of the regular file at `path`, and refuses more than `limit_bytes`.
StatusOr<std::string> ReadText(const Path& path, int64_t limit_bytes);
// Returns the decoded text of the file or pipe at `path`, and refuses more than `limit_bytes`. A
// pipe can block for ever, so use this only for a path from the command line, never from a job.
StatusOr<std::string> ReadTextOrPipe(const Path& path, int64_t limit_bytes);

}  // namespace halfstep
