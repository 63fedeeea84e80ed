#include "worker/data/text_windows.h"

#include <algorithm>
#include <ranges>

#include "common/text.h"
#include "worker/data/byte_text.h"
#include "worker/data/file_kinds.h"
#include "worker/data/token_file.h"
#include "worker/data/tokenize.h"

namespace halfstep {
namespace {

class CachedText final : public TokenStream {
 public:
  CachedText(Path path, TokenCache cache, std::shared_ptr<const text::Codec> codec)
      : path_(std::move(path)), cache_(std::move(cache)), codec_(std::move(codec)) {}

  int64_t size() const override { return cache_.words(); }
  Status Read(int64_t first, std::span<int32_t> out) const override {
    HS_RETURN_IF_ERROR(cache_.Read(first, out));
    for (int32_t& token : out) token = IdIn(token);
    return OkStatus();
  }

  // Exact unless the tokenizer changes the text.
  SampleLocation Locate(int64_t token) const override {
    const auto record_at = [&](int64_t index) { return cache_.RecordAt(index).value_or(Record()); };
    const auto later = std::views::iota(int64_t{1}, cache_.records());
    const auto next = std::ranges::upper_bound(
        later, token, {}, [&](int64_t index) { return record_at(index).begin; });
    const Record record = record_at(next - later.begin());
    std::vector<int32_t> before(std::clamp<int64_t>(token - record.begin, 0, token));
    SampleLocation location{path_, record.offset_bytes};
    if (!Read(record.begin, before).ok()) return location;
    for (const int32_t id : before)
      location.offset_bytes += std::ssize(codec_->tokenizer.PieceOf(id));
    return location;
  }

 private:
  Path path_;
  TokenCache cache_;
  std::shared_ptr<const text::Codec> codec_;
};

// As ByteText would, so that a text is the same whether or not it is gzipped.
Status AddAsBytes(const TokenStream& stream, Checksum& checksum) {
  constexpr int64_t kBlockTokens = 1 << 16;
  std::vector<int32_t> ids;
  for (int64_t first = 0; first < stream.size(); first += kBlockTokens) {
    ids.resize(std::min(kBlockTokens, stream.size() - first));
    HS_RETURN_IF_ERROR(stream.Read(first, ids));
    const std::string bytes(ids.begin(), ids.end());
    checksum.Add(std::as_bytes(std::span(bytes)));
  }
  return OkStatus();
}

StatusOr<std::unique_ptr<TokenStream>> OpenStream(const DataOptions& options, const Path& path,
                                                  Checksum& checksum, Tally& tally) {
  HS_ASSIGN_OR_RETURN(File file, File::OpenToRead(path));
  HS_ASSIGN_OR_RETURN(const std::string head, file.Head(4096));
  HS_RETURN_IF_ERROR(CheckIsText(path.string(), head));
  const bool in_bytes = options.codec.ok() && (*options.codec)->tokenizer.is_bytes();
  const std::string name = Lowercase(path.filename().string());
  const bool is_binary = name.ends_with(".bin") || name.ends_with(".bin.gz");
  const bool has_ids = NamesTokenFiles(options.format) ||
                       (options.format.empty() && is_binary &&
                        (!in_bytes || LooksLikeTokenFile(head, options.vocabulary)));
  // A model of bytes may learn a .bin of any bytes.
  if (options.format != "text")
    HS_RETURN_IF_ERROR(
        CheckFileKind(path, has_ids || is_binary ? ReadAs::kTokens : ReadAs::kPlainText));
  if (has_ids) return OpenTokenFile(options, std::move(file), checksum, tally);
  if (in_bytes) {
    StatusOr<std::unique_ptr<TokenStream>> in_place =
        ByteText::Open(std::move(file), options.vocabulary, checksum, *options.progress);
    if (!in_place.ok() || *in_place != nullptr) return in_place;
  }

  HS_ASSIGN_OR_RETURN(TokenCache cache, Tokenize(options, TextForm::kStream, path));
  tally.Add(cache.tally());
  const std::string fingerprint = cache.fingerprint();
  auto text = std::make_unique<CachedText>(path, std::move(cache), *options.codec);
  if (in_bytes) HS_RETURN_IF_ERROR(AddAsBytes(*text, checksum));
  if (!in_bytes) checksum.Add(std::as_bytes(std::span(fingerprint)));
  return text;
}

class TextWindows final : public Examples {
 public:
  Status Open(const DataOptions& options, std::span<const Path> paths, Tally& tally) {
    if (options.objective == Objective::kMaskedToken) {
      HS_RETURN_IF_ERROR(options.codec.status());
      prefix_ = (*options.codec)->Prefix();
      suffix_ = (*options.codec)->Suffix();
      overlap_ = 0;
    }
    for (const std::vector<int32_t>* ids : {&prefix_, &suffix_}) {
      if (!ids->empty() && std::ranges::max(*ids) >= options.vocabulary)
        return Invalid("the tokenizer's special tokens are outside the model's vocabulary");
    }
    step_ = options.sequence_length - std::ssize(prefix_) - std::ssize(suffix_);
    if (step_ < 1)
      return Invalid(
          "data.sequence_length has room only for the tokenizer's special tokens; raise it");
    for (const Path& path : paths) {
      HS_ASSIGN_OR_RETURN(files_.emplace_back(), OpenStream(options, path, checksum_, tally));
      starts_.push_back(starts_.back() + files_.back()->size());
    }
    if (size() > 0) return OkStatus();
    return Invalid(
        "the text has {} tokens, which is shorter than one window of {}{}; add text or lower "
        "data.sequence_length",
        starts_.back(), step_, overlap_ > 0 ? " and the token after it" : "");
  }

  int64_t size() const override { return (starts_.back() - overlap_) / step_; }
  std::string fingerprint() const override { return checksum_.Hex(); }
  bool uniform() const override { return true; }
  Size SizeOf(int64_t /*example*/) const override {
    return {std::ssize(prefix_) + overlap_ + step_ + std::ssize(suffix_), step_};
  }

  Status Read(int64_t example, std::vector<int32_t>& tokens) const override {
    tokens.assign(prefix_.begin(), prefix_.end());
    tokens.resize(prefix_.size() + overlap_ + step_);
    std::span<int32_t> out = std::span(tokens).subspan(prefix_.size());
    for (int64_t first = example * step_, file = FileAt(first); !out.empty(); ++file) {
      const int64_t count = std::min(std::ssize(out), starts_[file + 1] - first);
      HS_RETURN_IF_ERROR(files_[file]->Read(first - starts_[file], out.first(count)));
      out = out.subspan(count);
      first += count;
    }
    for (int32_t& token : std::span(tokens).first(prefix_.size() + overlap_)) token |= kContextMark;
    for (const int32_t id : suffix_) tokens.push_back(id | kContextMark);
    return OkStatus();
  }

  std::optional<SampleLocation> Locate(int64_t example) const override {
    const int64_t file = FileAt(example * step_);
    return files_[file]->Locate(example * step_ - starts_[file]);
  }

 private:
  int64_t FileAt(int64_t token) const {
    return std::ranges::upper_bound(starts_, token) - starts_.begin() - 1;
  }

  int64_t step_ = 0;
  int64_t overlap_ = 1;
  std::vector<int32_t> prefix_;
  std::vector<int32_t> suffix_;
  std::vector<std::unique_ptr<TokenStream>> files_;
  std::vector<int64_t> starts_ = {0};  // Each file's first token, then the end.
  Checksum checksum_;
};

}  // namespace

StatusOr<std::unique_ptr<Examples>> OpenTextWindows(const DataOptions& options,
                                                    std::span<const Path> paths, Tally& tally) {
  auto windows = std::make_unique<TextWindows>();
  HS_RETURN_IF_ERROR(windows->Open(options, paths, tally));
  return windows;
}

}  // namespace halfstep
