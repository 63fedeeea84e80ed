#pragma once

#include "worker/data/data_options.h"
#include "worker/data/line_fields.h"
#include "worker/data/text_pieces.h"
#include "worker/data/token_cache.h"

namespace halfstep {

// How a text file is divided into examples.
enum class TextForm : uint8_t {
  kStream,     // Plain text, whose pieces are joined again.
  kJsonLines,  // An example to a line.
  kParallel,   // An example to a line, with sources and targets in two files.
};

// Turns pieces of a file into marked tokens. Use each ExampleMaker from one thread.
class ExampleMaker {
 public:
  // `options` must have a codec, and must outlive the ExampleMaker.
  ExampleMaker(const DataOptions& options, TextForm form)
      : options_(options), codec_(**options.codec), form_(form), encoder_(codec_.tokenizer) {}

  // Adds the record of `piece` to `block`, or else counts why the piece is left out. An error is
  // worded to follow the file's name, as in "line 3 is not JSON".
  Status Add(const Piece& piece, TokenBlock& block);

 private:
  Status FromStream(const Piece& piece);
  Status FromJson(std::string_view line);
  Status FromDocument(LineFields& fields);
  Status FromChat(LineFields& fields);
  Status FromTwoTexts(LineFields& fields);
  Status Make(const Piece& piece);
  Status FromPair(std::string_view source, std::string_view target);
  Status FromMaskable(std::string_view first, std::string_view second);

  // The text's ids, without the `prefix` and the `suffix` that it may have been saved with.
  StatusOr<std::vector<int32_t>> Bare(std::string_view text, std::span<const int32_t> prefix,
                                      std::span<const int32_t> suffix,
                                      text::Place place = text::Place::kFirst);
  void Append(std::span<const int32_t> ids, int32_t marks);
  // Cuts a sequence whose tokens each predict the next.
  void FinishShifted();
  void NoteCut(int64_t tokens);

  const DataOptions& options_;
  const text::Codec& codec_;
  const TextForm form_;
  text::Encoder encoder_;
  // Of the example in hand. With no tokens, it is left out.
  std::vector<int32_t> tokens_;
  std::string reference_;
  Tally tally_;
};

}  // namespace halfstep
