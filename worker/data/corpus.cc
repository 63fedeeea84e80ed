#include "worker/data/corpus.h"

#include <algorithm>
#include <cmath>

#include "common/text.h"
#include "worker/data/text_windows.h"
#include "worker/data/tokenize.h"

namespace halfstep {
namespace {

constexpr size_t kMostFiles = 50'000;  // Each is one of the 65,530 mappings that Linux allows.

// Files with an example to a line.
class Records final : public Examples {
 public:
  explicit Records(const DataOptions& options)
      : objective_(options.objective), length_(options.sequence_length) {}

  void Add(Path path, TokenCache cache) {
    const std::string fingerprint = cache.fingerprint();
    checksum_.Add(std::as_bytes(std::span(fingerprint)));
    tally_.Add(cache.tally());
    starts_.push_back(size() + cache.records());
    files_.push_back({std::move(path), std::move(cache)});
  }

  const Tally& tally() const { return tally_; }
  int64_t size() const override { return starts_.back(); }
  std::string fingerprint() const override { return checksum_.Hex(); }
  bool uniform() const override { return false; }

  Size SizeOf(int64_t example) const override {
    const Record record = Find(example).second;
    return {std::max(record.tokens, 1), std::max(record.predicted, 1)};
  }

  Status Read(int64_t example, std::vector<int32_t>& tokens) const override {
    const auto [file, record] = Find(example);
    const int64_t context = int64_t{record.tokens} - record.predicted;
    const bool fits =
        objective_ == Objective::kTranslation
            ? std::max<int64_t>(context, record.predicted) <= length_
            : record.tokens <= length_ + (objective_ == Objective::kNextToken ? 1 : 0);
    if (!fits || record.predicted < 1 || context < 0) return file->cache.Damaged();
    tokens.resize(record.tokens);
    HS_RETURN_IF_ERROR(file->cache.Read(record.begin, tokens));
    const bool sound = std::ranges::count_if(tokens, &IsContext) == context &&
                       (objective_ == Objective::kMaskedToken || IsContext(tokens[0]));
    return sound ? OkStatus() : file->cache.Damaged();
  }

  std::string Reference(int64_t example) const override {
    const auto [file, record] = Find(example);
    return file->cache.ReferenceOf(record);
  }

  std::optional<SampleLocation> Locate(int64_t example) const override {
    const auto [file, record] = Find(example);
    return SampleLocation{file->path, record.offset_bytes, record.line};
  }

 private:
  struct Source {
    Path path;
    TokenCache cache;
  };

  std::pair<const Source*, Record> Find(int64_t example) const {
    const int64_t file = std::ranges::upper_bound(starts_, example) - starts_.begin() - 1;
    return {&files_[file], files_[file].cache.RecordAt(example - starts_[file])};
  }

  const Objective objective_;
  const int64_t length_;
  std::vector<Source> files_;
  std::vector<int64_t> starts_ = {0};
  Tally tally_;
  Checksum checksum_;
};

class Subset final : public Examples {
 public:
  Subset(SharedExamples all, Range part) : all_(std::move(all)), part_(part) {}

  int64_t size() const override { return part_.size(); }
  std::string fingerprint() const override {
    return fmt::format("{}:{}-{}", all_->fingerprint(), part_.begin, part_.end);
  }
  bool uniform() const override { return all_->uniform(); }
  Size SizeOf(int64_t example) const override { return all_->SizeOf(Within(example)); }
  Status Read(int64_t example, std::vector<int32_t>& tokens) const override {
    return all_->Read(Within(example), tokens);
  }
  std::string Reference(int64_t example) const override { return all_->Reference(Within(example)); }
  std::optional<SampleLocation> Locate(int64_t example) const override {
    return all_->Locate(Within(example));
  }

 private:
  int64_t Within(int64_t example) const {
    return uniform() ? part_.begin + example
                     : Permute(ChildKey(0, "held out"), all_->size(), part_.begin + example);
  }

  const SharedExamples all_;
  const Range part_;
};

class RandomTokens final : public Examples {
 public:
  RandomTokens(int64_t count, Size each, int64_t vocabulary)
      : count_(count), each_(each), vocabulary_(vocabulary) {}

  int64_t size() const override { return count_; }
  std::string fingerprint() const override { return ""; }
  bool uniform() const override { return true; }
  Size SizeOf(int64_t /*example*/) const override { return each_; }

  Status Read(int64_t example, std::vector<int32_t>& tokens) const override {
    tokens.resize(each_.tokens);
    for (int64_t i = 0; i < each_.tokens; ++i)
      tokens[i] = static_cast<int32_t>(ChildKey(example, i) % vocabulary_) |
                  (i < each_.tokens - each_.predicted ? kContextMark : 0);
    return OkStatus();
  }

 private:
  const int64_t count_;
  const Size each_;
  const int64_t vocabulary_;
};

StatusOr<std::vector<Path>> ExpandAll(const Sandbox& sandbox,
                                      const std::vector<std::string>& patterns) {
  std::vector<Path> all;
  for (const std::string& pattern : patterns) {
    HS_ASSIGN_OR_RETURN(const std::vector<Path> paths, sandbox.Expand(pattern));
    all.insert(all.end(), paths.begin(), paths.end());
    if (all.size() > kMostFiles)
      return Invalid("it names over {} files, which is the limit", kMostFiles);
  }
  return all;
}

bool IsJsonLines(const DataOptions& options, const Path& path) {
  if (!options.format.empty()) return options.format == "jsonl";
  std::string name = Lowercase(path.filename().string());
  if (name.ends_with(".gz")) name.resize(name.size() - 3);
  // To a model of bytes, a .json is as likely to be plain text.
  const bool may_be_text = options.codec.ok() && (*options.codec)->tokenizer.is_bytes() &&
                           options.objective == Objective::kNextToken && options.text_field.empty();
  return name.ends_with(".jsonl") ||
         (!may_be_text && (name.ends_with(".json") || name.ends_with(".ndjson")));
}

void Describe(const DataOptions& options, const Records& records, const std::string& key,
              std::vector<std::string>& notes) {
  const Tally& tally = records.tally();
  const std::string all = Count(records.size() + tally.empty + tally.too_long,
                                options.objective == Objective::kTranslation ? "pair" : "sample");
  if (tally.cut > 0)
    notes.push_back(fmt::format("{}: cut {} of {} to data.sequence_length, {}, which loses {}", key,
                                tally.cut, all, options.sequence_length,
                                Count(tally.cut_tokens, "token")));
  if (tally.too_long > 0)
    notes.push_back(fmt::format("{}: left out {} of {} as too long for data.sequence_length, {}",
                                key, tally.too_long, all, options.sequence_length));
  if (tally.empty > 0)
    notes.push_back(fmt::format("{}: left out {} of {} as empty, or with nothing to predict", key,
                                tally.empty, all));
}

StatusOr<SharedExamples> OpenFiles(const DataOptions& options, const CorpusFiles& files,
                                   std::vector<std::string>& notes) {
  HS_ASSIGN_OR_RETURN(const std::vector<Path> paths, ExpandAll(options.sandbox, files.patterns));
  HS_ASSIGN_OR_RETURN(const std::vector<Path> translations,
                      ExpandAll(options.sandbox, files.translations));
  const auto is_json = [&](const Path& path) { return IsJsonLines(options, path); };
  const bool translates = options.objective == Objective::kTranslation;
  const bool parallel = !translations.empty();
  if (parallel && !translates)
    return Invalid("it has {}_targets, but this model does not translate", files.key);
  if (parallel && translations.size() != paths.size())
    return Invalid("it has {}, but {}_targets has {}", Count(std::ssize(paths), "file"), files.key,
                   translations.size());
  const auto lines = std::ranges::find_if(paths, is_json);
  if (lines != paths.end() && parallel)
    return Invalid("{} is JSON Lines, which holds both sides; leave {}_targets out",
                   lines->string(), files.key);
  if (const auto other = std::ranges::find_if_not(paths, is_json);
      lines != paths.end() && other != paths.end())
    return Invalid("{} is JSON Lines and {} is not, and the two cannot be mixed", lines->string(),
                   other->string());
  if (lines == paths.end() && !(options.text_field + options.target_field).empty())
    return Invalid(
        "data.text_field and data.target_field are for JSON Lines, which {} is not; set "
        "data.format",
        paths[0].string());
  if (lines == paths.end() && !parallel) {
    if (translates)
      return Invalid("a model that translates needs JSON Lines, or {}_targets", files.key);
    return OpenTextWindows(options, paths);
  }
  if (parallel && options.format == "tokens")
    return Invalid("parallel text cannot be token files, which have no lines");

  auto records = std::make_shared<Records>(options);
  for (size_t i = 0; i < paths.size(); ++i) {
    HS_ASSIGN_OR_RETURN(TokenCache cache,
                        parallel ? Tokenize(options, TextForm::kParallel, paths[i], translations[i])
                                 : Tokenize(options, TextForm::kJsonLines, paths[i]));
    records->Add(paths[i], std::move(cache));
  }
  Describe(options, *records, files.key, notes);
  if (records->size() > 0) return records;
  return Invalid("it has no sample to learn from{}",
                 records->tally().too_long > 0 ? "; raise data.sequence_length" : "");
}

}  // namespace

StatusOr<SharedExamples> OpenCorpus(const DataOptions& options, const CorpusFiles& files,
                                    std::vector<std::string>& notes) {
  StatusOr<SharedExamples> examples = OpenFiles(options, files, notes);
  if (examples.ok() || absl::IsResourceExhausted(examples.status())) return examples;
  return Invalid("{}: {}", files.key, Message(examples.status()));
}

StatusOr<std::pair<SharedExamples, SharedExamples>> HoldOut(const SharedExamples& all,
                                                            double fraction) {
  if (all->size() < 2)
    return Invalid("data.valid_fraction needs two samples or more, but data.train has one");
  const int64_t held = std::clamp<int64_t>(
      std::llround(fraction * static_cast<double>(all->size())), 1, all->size() - 1);
  const int64_t cut = all->size() - held;
  return std::pair<SharedExamples, SharedExamples>(
      std::make_shared<Subset>(all, Range{0, cut}),
      std::make_shared<Subset>(all, Range{cut, all->size()}));
}

SharedExamples RandomExamples(const DataOptions& options, int64_t count) {
  const int64_t length = options.sequence_length;
  const int64_t context = options.objective == Objective::kTranslation ? length
                          : options.objective == Objective::kNextToken ? 1
                                                                       : 0;
  return std::make_shared<RandomTokens>(count, Examples::Size{context + length, length},
                                        options.vocabulary);
}

}  // namespace halfstep
