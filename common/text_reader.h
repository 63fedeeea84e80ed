#pragma once

#include <memory>
#include <optional>
#include <string>

#include "common/files.h"

struct gzFile_s;  // NOLINT(readability-identifier-naming): zlib's

namespace halfstep {

// Reads text as people save it, a block at a time: gzipped or not, in UTF-8 or UTF-16, with or
// without a byte order mark, with LF or CRLF. What it gives is the same for all: UTF-8 with LF, as
// far as the file is sound. Its errors are kInvalidArgument.
class TextReader {
 public:
  static constexpr size_t kMaxLineBytes = 16 << 20;

  static StatusOr<TextReader> Open(const Path& path);

  const Path& path() const { return path_; }
  // Of the file as it is stored.
  int64_t bytes_read() const;

  // Appends some more to `text`. False at the end.
  StatusOr<bool> Read(std::string& text);
  // Without its newline; valid until the next call. Use this or Read, not both.
  StatusOr<std::optional<std::string_view>> ReadLine();

 private:
  enum class Encoding : uint8_t { kUnknown, kUtf8, kLittleEndian, kBigEndian };

  TextReader(Path path, gzFile_s* file);
  Status ChooseEncoding();
  // Moves whole characters from `raw_` to `text`.
  Status Decode(bool ended, std::string& text);

  Path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
  Encoding encoding_ = Encoding::kUnknown;
  std::string raw_;
  bool held_return_ = false;  // A CR that an LF may follow.
  std::string lines_;
  size_t line_start_ = 0;
  int64_t lines_read_ = 0;
};

// Whether a file that starts so needs more than to have its mark and its CRs left out.
bool NeedsDecoding(std::string_view head);
// Refuses what is often given in place of text: a Git LFS pointer, an archive, a table.
Status CheckIsText(const Path& path, std::string_view head);
bool IsLfsPointer(std::string_view head);

// All of a file, through a TextReader.
StatusOr<std::string> ReadText(const Path& path, int64_t limit_bytes);

}  // namespace halfstep
