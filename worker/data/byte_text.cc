#include "worker/data/byte_text.h"

#include <algorithm>
#include <string_view>

#include "common/text.h"
#include "common/text_reader.h"

namespace halfstep {
namespace {

constexpr int64_t kBlockBytes = 16 << 10;

// Whether a file is gzip or UTF-16, has CR line ends, or starts with two marks. `head` is the block
// from which TextReader would tell.
bool NeedsDecoding(std::string_view head) {
  return head.starts_with("\x1f\x8b") || IsUtf16(head) || EndsLinesInCr(head) ||
         WithoutByteOrderMark(head).starts_with(kByteOrderMark);
}

bool IsDropped(const std::string& bytes, size_t at) {
  return bytes[at] == '\r' && bytes[at + 1] == '\n';
}

// Drops the CR of each CRLF that starts in the first `size` bytes of `block`, and all after those.
void KeepTokens(std::string& block, size_t size) {
  size_t kept = std::min(size, block.find('\r'));
  for (size_t i = kept; i < size; ++i) {
    if (!IsDropped(block, i)) block[kept++] = block[i];
  }
  block.resize(kept);
}

}  // namespace

StatusOr<std::unique_ptr<TokenStream>> ByteText::Open(File file, int64_t vocabulary,
                                                      Checksum& checksum, LoadProgress& progress) {
  HS_ASSIGN_OR_RETURN(const std::string head, file.Head(TextReader::kBlockBytes));
  if (NeedsDecoding(head)) return nullptr;
  auto text = std::make_unique<ByteText>();
  text->start_ = std::ssize(head) - std::ssize(WithoutByteOrderMark(head));
  text->vocabulary_ = vocabulary;
  HS_ASSIGN_OR_RETURN(text->file_, CheckedFile::Open(std::move(file)));
  Checksum with_text = checksum.Fork();
  HS_ASSIGN_OR_RETURN(const bool indexed, text->Index(with_text, progress));
  if (!indexed) return nullptr;
  checksum = std::move(with_text);
  return text;
}

StatusOr<bool> ByteText::Index(Checksum& checksum, LoadProgress& progress) {
  std::string block;
  for (int64_t offset = start_; offset < file_.size(); offset += kBlockBytes) {
    // A little more, to see the LF or the mark that follows the block's last byte.
    block.resize(std::min(kBlockBytes + std::ssize(kByteOrderMark), file_.size() - offset));
    HS_RETURN_IF_ERROR(file_.Read(offset, std::as_writable_bytes(std::span(block))));
    if (block.find("\n\ufeff") != std::string::npos) return false;
    if (vocabulary_ < 256) {
      const std::string_view own = std::string_view(block).substr(0, kBlockBytes);
      const auto* high =
          std::ranges::find_if(own, [&](unsigned char byte) { return byte >= vocabulary_; });
      if (high != own.end()) {
        return Invalid(
            "{} has the byte {} at offset {}, but the model has only {} tokens; set "
            "model.config.vocab_size to 256",
            file_.path().string(), static_cast<unsigned char>(*high), offset + (high - own.begin()),
            vocabulary_);
      }
    }
    KeepTokens(block, std::min<size_t>(kBlockBytes, block.size()));
    checksum.Add(std::as_bytes(std::span(block)));
    tokens_before_.push_back(size_);
    size_ += std::ssize(block);
    progress.Tick();
  }
  if (size_ == file_.size() - start_) tokens_before_ = std::vector<int64_t>();
  return true;
}

StatusOr<int64_t> ByteText::OffsetOf(int64_t token) const {
  if (tokens_before_.empty()) return start_ + token;
  const auto block = std::ranges::upper_bound(tokens_before_, token) - 1;
  const int64_t offset = start_ + (block - tokens_before_.begin()) * kBlockBytes;
  HS_ASSIGN_OR_RETURN(const std::string bytes, file_.ReadUpTo(offset, kBlockBytes + 1));
  int64_t at = 0;
  for (int64_t skip = token - *block; at < std::ssize(bytes); ++at) {
    if (!IsDropped(bytes, at) && skip-- == 0) break;
  }
  return offset + at;
}

Status ByteText::Read(int64_t first, std::span<int32_t> out) const {
  HS_ASSIGN_OR_RETURN(const int64_t offset, OffsetOf(first));
  HS_ASSIGN_OR_RETURN(std::string bytes, file_.ReadUpTo(offset, 2 * std::ssize(out)));
  KeepTokens(bytes, bytes.size());
  if (bytes.size() < out.size()) return file_.Changed();
  for (size_t i = 0; i < out.size(); ++i) {
    out[i] = static_cast<unsigned char>(bytes[i]);
    if (out[i] >= vocabulary_) return file_.Changed();
  }
  return OkStatus();
}

}  // namespace halfstep
