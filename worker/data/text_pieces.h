// Reads files as pieces that threads can tokenise apart.
#pragma once

#include <optional>
#include <string>

#include "common/text_reader.h"
#include "worker/tokenizer/tokenizer.h"

namespace halfstep {

// A line or a run of text, and where in its file it starts.
struct Piece {
  std::string text;
  std::string translation;  // The line that goes with it, in parallel text.
  int64_t offset_bytes = 0;
  int64_t line = 1;  // The line that the piece starts on.
};

// Reads one file, or two parallel files, as pieces. Call either NextLine or NextRun, never both.
class TextPieces {
 public:
  // Opens the text file `path`. `translations` names the target file of parallel text, and is
  // otherwise empty.
  static StatusOr<TextPieces> Open(const Path& path, const Path& translations = {});

  // Returns how many bytes of the stored file at `path` have been read.
  int64_t bytes_read() const { return reader_.bytes_read(); }
  // Returns whether a file has been irregular so far, as TextDecoder::irregular has it.
  bool irregular() const {
    return reader_.irregular() || (translations_ && translations_->irregular());
  }

  // Returns the next line, or nullopt at the end of the file.
  StatusOr<std::optional<Piece>> NextLine();
  // Returns the next run of text, cut where that changes none of the tokens that `encoder` gives,
  // or nullopt at the end of the file.
  StatusOr<std::optional<Piece>> NextRun(text::Encoder& encoder);

 private:
  explicit TextPieces(TextReader reader) : reader_(std::move(reader)) {}
  // After one of the two files has ended, with the other's next line.
  Status CheckRestIsBlank(std::string_view line, bool of_translations);
  Piece Take(std::string text, int64_t bytes, int64_t lines);

  TextReader reader_;
  std::optional<TextReader> translations_;
  std::string pending_;
  int64_t offset_bytes_ = 0;
  int64_t line_ = 1;
};

}  // namespace halfstep
