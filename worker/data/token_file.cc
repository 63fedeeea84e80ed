#include "worker/data/token_file.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "common/mapped_file.h"
#include "common/text.h"

namespace halfstep {
namespace {

constexpr int64_t kLlmcHeaderBytes = 1024;

struct Layout {
  int64_t start = 0;
  int64_t width = 2;  // Bytes in an id.
  std::optional<int64_t> count;
};

// llm.c's header is 32-bit words: a magic number, a version and the count of ids.
Layout LayoutOf(std::string_view head) {
  std::array<int32_t, 3> words{};
  std::memcpy(words.data(), head.data(), std::min(head.size(), sizeof(words)));
  if (words[0] == 20240520 && words[1] == 1) return {kLlmcHeaderBytes, 2, words[2]};
  if (words[0] == 20240801 && words[1] == 7) return {kLlmcHeaderBytes, 4, words[2]};
  return {};
}

uint32_t IdAt(const char* ids, int64_t index, int64_t width) {
  uint32_t id = 0;
  width == 2 ? std::memcpy(&id, ids + 2 * index, 2) : std::memcpy(&id, ids + 4 * index, 4);
  return id;
}

class TokenFile final : public TokenStream {
 public:
  TokenFile(MappedFile file, const Layout& layout, int64_t vocabulary)
      : file_(std::move(file)), layout_(layout), vocabulary_(vocabulary) {}

  int64_t size() const override { return (file_.size() - layout_.start) / layout_.width; }
  SampleLocation Locate(int64_t token) const override {
    return {file_.path(), layout_.start + token * layout_.width};
  }

  Status Read(int64_t first, std::span<int32_t> out) const override {
    HS_RETURN_IF_ERROR(file_.CheckWhole());
    const std::string ids =
        file_.ReadUpTo(layout_.start + first * layout_.width, std::ssize(out) * layout_.width);
    for (int64_t i = 0; i < std::ssize(out); ++i) {
      const uint32_t id = IdAt(ids.data(), i, layout_.width);
      if (id >= vocabulary_) return file_.Changed();
      out[i] = static_cast<int32_t>(id);
    }
    return OkStatus();
  }

  // With read calls, because the mapping does not read ahead.
  Status Scan(const File& file, Checksum& checksum, LoadProgress& progress) const {
    constexpr int64_t kBlockTokens = 1 << 18;
    std::string block;
    for (int64_t first = 0; first < size(); first += kBlockTokens, progress.Tick()) {
      const int64_t count = std::min(kBlockTokens, size() - first);
      block.resize(count * layout_.width);
      HS_RETURN_IF_ERROR(
          file.ReadAt(Locate(first).offset_bytes, std::as_writable_bytes(std::span(block))));
      checksum.Add(std::as_bytes(std::span(block)));
      for (int64_t i = 0; i < count; ++i) {
        if (const uint32_t id = IdAt(block.data(), i, layout_.width); id >= vocabulary_) {
          return Invalid(
              "{} has the token id {} at offset {}, but the model has only {} tokens; was it made "
              "with another tokenizer?",
              file.path().string(), id, Locate(first + i).offset_bytes, vocabulary_);
        }
      }
    }
    return OkStatus();
  }

 private:
  MappedFile file_;
  Layout layout_;
  int64_t vocabulary_;
};

}  // namespace

StatusOr<std::unique_ptr<TokenStream>> OpenTokenFile(const File& file, int64_t vocabulary,
                                                     Checksum& checksum, LoadProgress& progress) {
  HS_ASSIGN_OR_RETURN(const std::string head, file.Head(12));
  if (head.empty()) return Invalid("{} is empty", file.path().string());
  if (head.starts_with("\x1f\x8b\x08"))
    return Invalid("{} is compressed, but token files are read in place; unpack it with gunzip",
                   file.path().string());
  HS_ASSIGN_OR_RETURN(MappedFile mapped, MappedFile::Map(file));
  const Layout layout = LayoutOf(head);
  if (layout.count &&
      (*layout.count < 0 || mapped.size() != layout.start + *layout.count * layout.width))
    return Invalid("{} has {} bytes, but its header says that it holds {} tokens; is it cut short?",
                   file.path().string(), mapped.size(), *layout.count);
  if (mapped.size() % 2 != 0)
    return Invalid("{} has an odd number of bytes, so it is cut short, or is not 16-bit token ids",
                   file.path().string());
  auto tokens = std::make_unique<TokenFile>(std::move(mapped), layout, vocabulary);
  HS_RETURN_IF_ERROR(tokens->Scan(file, checksum, progress));
  return tokens;
}

bool LooksLikeTokenFile(std::string_view head, int64_t vocabulary) {
  if (LayoutOf(head).count) return true;
  const bool is_text =
      head.find('\0') == std::string_view::npos && Utf8Prefix(head) + 3 >= head.size();
  if (is_text || vocabulary != 256) return !is_text;
  for (size_t high_byte = 1; high_byte < head.size(); high_byte += 2) {
    if (head[high_byte] != 0) return false;
  }
  return true;
}

}  // namespace halfstep
