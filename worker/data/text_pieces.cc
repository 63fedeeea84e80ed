#include "worker/data/text_pieces.h"

#include <algorithm>

#include "common/text.h"

namespace halfstep {
namespace {

constexpr size_t kRunBytes = 128 << 10;
// A cut is tried on this much text to either side.
constexpr size_t kMarginBytes = 256;

bool IsBlank(std::string_view line) {
  return line.find_first_not_of(" \t\r") == std::string_view::npos;
}

// At a word's end, or after a single newline.
bool IsSeam(std::string_view text, size_t at) {
  const auto is_space = [&](size_t place) {
    return static_cast<unsigned char>(text[place]) <= ' ';
  };
  return is_space(at) ? !is_space(at - 1) : text[at - 1] == '\n' && !is_space(at - 2);
}

bool CutChangesNothing(text::Encoder& encoder, std::string_view text, size_t at) {
  const auto character_at = [&](size_t place) {
    for (int back = 0; back < 3 && IsContinuationByte(text[place]); ++back) --place;
    return place;
  };
  const size_t begin = character_at(at - kMarginBytes);
  const size_t end = character_at(at + kMarginBytes);
  std::vector<int32_t> whole;
  std::vector<int32_t> parts;
  Status status = encoder.Encode(text.substr(begin, end - begin), whole, text::Place::kContinued);
  status.Update(encoder.Encode(text.substr(begin, at - begin), parts, text::Place::kContinued));
  status.Update(encoder.Encode(text.substr(at, end - at), parts, text::Place::kContinued));
  return !status.ok() || whole == parts;  // Whoever tokenises the piece will say what is wrong.
}

}  // namespace

StatusOr<TextPieces> TextPieces::Open(const Path& path, const Path& translations) {
  HS_ASSIGN_OR_RETURN(TextReader reader, TextReader::Open(path));
  TextPieces pieces(std::move(reader));
  if (!translations.empty()) {
    HS_ASSIGN_OR_RETURN(pieces.translations_, TextReader::Open(translations));
  }
  return pieces;
}

Piece TextPieces::Take(std::string text, int64_t bytes, int64_t lines) {
  Piece piece{.text = std::move(text), .offset_bytes = offset_bytes_, .line = line_};
  offset_bytes_ += bytes;
  line_ += lines;
  return piece;
}

StatusOr<std::optional<Piece>> TextPieces::NextLine() {
  HS_ASSIGN_OR_RETURN(const std::optional<std::string_view> line, reader_.ReadLine());
  std::optional<std::string_view> translation = line ? std::optional("") : std::nullopt;
  if (translations_) {
    HS_ASSIGN_OR_RETURN(translation, translations_->ReadLine());
  }
  if (line.has_value() != translation.has_value())
    HS_RETURN_IF_ERROR(CheckRestIsBlank(line ? *line : *translation, !line));
  if (!line || !translation) return std::nullopt;
  Piece piece = Take(std::string(*line), std::ssize(*line) + 1, 1);
  piece.translation = *translation;
  return piece;
}

Status TextPieces::CheckRestIsBlank(std::string_view line, bool of_translations) {
  int64_t last_written = 0;
  std::optional<std::string_view> next = line;
  for (int64_t number = line_; next; ++number) {
    if (!IsBlank(*next)) last_written = number;
    HS_ASSIGN_OR_RETURN(next, (of_translations ? *translations_ : reader_).ReadLine());
  }
  if (last_written == 0) return OkStatus();
  return Invalid("{} has {}, but {} has {}; they must go line for line", reader_.path().string(),
                 Count(of_translations ? line_ - 1 : last_written, "line"),
                 translations_->path().string(), of_translations ? last_written : line_ - 1);
}

StatusOr<std::optional<Piece>> TextPieces::NextRun(text::Encoder& encoder) {
  constexpr int kMaxTries = 16;  // In one block, so that a tokenizer with no seams costs little.
  size_t at = kRunBytes;
  for (bool found = false; !found;) {
    for (int tries = 0; !found && at + kMarginBytes < pending_.size(); at += found ? 0 : 1)
      found =
          IsSeam(pending_, at) && ++tries <= kMaxTries && CutChangesNothing(encoder, pending_, at);
    if (found) break;
    if (pending_.size() > TextReader::kMaxLineBytes)
      return Invalid("{} line {} goes on for over {} with no space to cut it at",
                     reader_.path().string(), line_ + std::ranges::count(pending_, '\n'),
                     FormatBytes(TextReader::kMaxLineBytes));
    HS_ASSIGN_OR_RETURN(const bool more, reader_.Read(pending_));
    if (!more) at = pending_.size();
    found = !more;
  }
  if (pending_.empty()) return std::nullopt;
  std::string run = pending_.substr(0, at);
  pending_.erase(0, at);
  const int64_t lines = std::ranges::count(run, '\n');
  return Take(std::move(run), static_cast<int64_t>(at), lines);
}

}  // namespace halfstep
