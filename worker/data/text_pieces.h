// Reads files as pieces that threads can tokenise apart.
#pragma once

#include <optional>
#include <string>

#include "common/text_reader.h"
#include "worker/tokenizer/tokenizer.h"

namespace halfstep {

struct Piece {
  std::string text;
  std::string translation;  // The line that goes with it, in parallel text.
  int64_t offset_bytes = 0;
  int64_t line = 1;  // That it starts on.
};

class TextPieces {
 public:
  // `translations` is empty unless the text is parallel.
  static StatusOr<TextPieces> Open(const Path& path, const Path& translations = {});

  int64_t bytes_read() const { return reader_.bytes_read(); }

  // Use one of these two. Each gives nothing at the end.
  StatusOr<std::optional<Piece>> NextLine();
  // The text is cut where that changes none of its tokens.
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
