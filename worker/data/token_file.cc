#include "worker/data/token_file.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <vector>

#include "common/checked_file.h"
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

uint64_t IdAt(std::string_view ids, int64_t index, int64_t width) {
  uint64_t id = 0;
  std::memcpy(&id, &ids[width * index], width);
  return id;
}

// Wide ids show by their high bytes, which are nearly all zero. As 16-bit ids, every second token
// would then be among the vocabulary's first few, which no text is like.
int64_t WidthOfBareIds(std::string_view head, int64_t file_bytes) {
  for (const int64_t width : {8, 4}) {
    uint64_t largest = 0;
    uint64_t largest_low = 0;
    for (int64_t i = 0; i < std::ssize(head) / width; ++i) {
      largest = std::max(largest, IdAt(head, i, width));
      largest_low = std::max(largest_low, IdAt(head, i, width) & 0xffff);
    }
    const uint64_t limit = largest_low < 256 ? 256 : 1 << 20;
    if (file_bytes % width == 0 && largest > 0 && largest < limit) return width;
  }
  return 2;
}

// Whether `head` is an array of `Float` that holds only whole numbers, and not only zeros. Integer
// ids, read that way, give fractions or huge numbers within a few values.
template <typename Float>
bool HoldsIdsAs(std::string_view head) {
  constexpr size_t kMinValues = 8;
  std::vector<Float> values(head.size() / sizeof(Float));
  if (values.size() < kMinValues) return false;
  head.copy(reinterpret_cast<char*>(values.data()), values.size() * sizeof(Float));
  const auto is_id = [](Float value) {
    return value >= 0 && value < (1 << 24) && value == std::floor(value);
  };
  return std::ranges::all_of(values, is_id) && std::ranges::max(values) > 0;
}

class TokenFile final : public TokenStream {
 public:
  TokenFile(CheckedFile file, const Layout& layout, int64_t vocabulary)
      : file_(std::move(file)), layout_(layout), vocabulary_(vocabulary) {}

  int64_t size() const override { return (file_.size() - layout_.start) / layout_.width; }
  SampleLocation Locate(int64_t token) const override {
    return {file_.path(), layout_.start + token * layout_.width};
  }

  Status Read(int64_t first, std::span<int32_t> out) const override {
    HS_ASSIGN_OR_RETURN(const std::string ids, file_.ReadUpTo(Locate(first).offset_bytes,
                                                              std::ssize(out) * layout_.width));
    for (int64_t i = 0; i < std::ssize(out); ++i) {
      const uint64_t id = IdAt(ids, i, layout_.width);
      if (id >= vocabulary_) return file_.Changed();
      out[i] = static_cast<int32_t>(id);
    }
    return OkStatus();
  }

  Status Scan(Checksum& checksum, LoadProgress& progress) const {
    constexpr int64_t kBlockTokens = 1 << 18;
    std::string block;
    for (int64_t first = 0; first < size(); first += kBlockTokens, progress.Tick()) {
      const int64_t count = std::min(kBlockTokens, size() - first);
      block.resize(count * layout_.width);
      HS_RETURN_IF_ERROR(
          file_.Read(Locate(first).offset_bytes, std::as_writable_bytes(std::span(block))));
      checksum.Add(std::as_bytes(std::span(block)));
      for (int64_t i = 0; i < count; ++i) {
        if (const uint64_t id = IdAt(block, i, layout_.width); id >= vocabulary_) {
          return Invalid(
              "{} has the token id {} at offset {}, but the model has only {} tokens; was it made "
              "with another tokenizer? If its ids are not {} bits wide, set data.format to uint16, "
              "uint32 or uint64",
              file_.path().string(), id, Locate(first + i).offset_bytes, vocabulary_,
              8 * layout_.width);
        }
      }
    }
    return OkStatus();
  }

 private:
  CheckedFile file_;
  Layout layout_;
  uint64_t vocabulary_;
};

}  // namespace

StatusOr<std::unique_ptr<TokenStream>> OpenTokenFile(const DataOptions& options, File file,
                                                     Checksum& checksum, Tally& tally) {
  const std::string path = file.path();
  HS_ASSIGN_OR_RETURN(CheckedFile checked, CheckedFile::Open(std::move(file)));
  HS_ASSIGN_OR_RETURN(const std::string head, checked.ReadUpTo(0, 1 << 20));
  if (head.starts_with("\x1f\x8b\x08"))
    return Invalid("{} is compressed, but token files are read in place; unpack it with gunzip",
                   path);
  Layout layout = LayoutOf(head);
  if (layout.count &&
      (*layout.count < 0 || checked.size() != layout.start + *layout.count * layout.width))
    return Invalid("{} has {} bytes, but its header says that it holds {} tokens; is it cut short?",
                   path, checked.size(), *layout.count);
  if (!layout.count) {
    const bool has_width = options.format.starts_with("uint");
    if (!has_width && (HoldsIdsAs<float>(head) || HoldsIdsAs<double>(head)))
      return Invalid(
          "{} holds its ids as floating-point numbers; write them as integers, with "
          "ndarray.astype('uint32').tofile",
          path);
    layout.width =
        has_width ? std::stoi(options.format.substr(4)) / 8 : WidthOfBareIds(head, checked.size());
    tally.reread += layout.width > 2 ? 1 : 0;
  }
  if (checked.size() % layout.width != 0)
    return Invalid("{} has {} bytes, so it is cut short, or is not {}-bit token ids", path,
                   checked.size(), 8 * layout.width);
  auto tokens = std::make_unique<TokenFile>(std::move(checked), layout, options.vocabulary);
  HS_RETURN_IF_ERROR(tokens->Scan(checksum, *options.progress));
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
