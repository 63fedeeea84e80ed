#include "worker/data/corpus.h"

#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <set>

#include "common/remote_names.h"
#include "common/text.h"
#include "common/text_reader.h"
#include "worker/data/file_kinds.h"
#include "worker/data/text_windows.h"
#include "worker/data/token_file.h"
#include "worker/data/tokenize.h"

namespace halfstep {
namespace {

constexpr size_t kMaxFiles = 50'000;

// Files with an example to a line.
class Records final : public Examples {
 public:
  explicit Records(const DataOptions& options)
      : objective_(options.objective), length_(options.sequence_length) {}

  void Add(Path path, TokenCache cache) {
    const std::string fingerprint = cache.fingerprint();
    checksum_.Add(std::as_bytes(std::span(fingerprint)));
    tally_.Add(cache.tally());
    uniform_ &= cache.preparation().windows;
    starts_.push_back(size() + cache.records());
    files_.push_back({std::move(path), std::move(cache)});
  }

  const Tally& tally() const { return tally_; }
  int64_t size() const override { return starts_.back(); }
  std::string fingerprint() const override { return checksum_.Hex(); }
  bool uniform() const override { return uniform_; }

  Size SizeOf(int64_t example) const override {
    const auto [file, found] = Find(example);
    // Callers have no use for an error here, so the next Read gives it.
    if (!found.ok()) damaged_ = file;
    const Record record = found.value_or(Record());
    return {std::max(record.tokens, 1), std::max(record.predicted, 1)};
  }

  Status Read(int64_t example, std::vector<int32_t>& tokens) const override {
    if (const Source* damaged = damaged_) return damaged->cache.Damaged();
    const auto [file, found] = Find(example);
    HS_RETURN_IF_ERROR(found.status());
    const Record& record = *found;
    const int64_t context = int64_t{record.tokens} - record.predicted;
    const bool fits =
        objective_ == Objective::kTranslation
            ? std::max<int64_t>(context, record.predicted) <= length_
            : record.tokens <= length_ + (objective_ == Objective::kNextToken ? 1 : 0);
    if (uniform_ && objective_ == Objective::kNextToken && context != 1)
      return file->cache.Damaged();
    if (!fits || record.predicted < 1 || context < 0) return file->cache.Damaged();
    tokens.resize(record.tokens);
    HS_RETURN_IF_ERROR(file->cache.Read(record.begin, tokens));
    const bool sound = std::ranges::count_if(tokens, &IsContext) == context &&
                       (objective_ == Objective::kMaskedToken || IsContext(tokens[0]));
    return sound ? OkStatus() : file->cache.Damaged();
  }

  StatusOr<std::string> Reference(int64_t example) const override {
    const auto [file, record] = Find(example);
    HS_RETURN_IF_ERROR(record.status());
    return file->cache.ReferenceOf(*record);
  }

  std::optional<SampleLocation> Locate(int64_t example) const override {
    const auto [file, record] = Find(example);
    if (!record.ok()) return std::nullopt;
    return SampleLocation{file->path, record->offset_bytes, record->line};
  }

 private:
  struct Source {
    Path path;
    TokenCache cache;
  };

  std::pair<const Source*, StatusOr<Record>> Find(int64_t example) const {
    const int64_t file = std::ranges::upper_bound(starts_, example) - starts_.begin() - 1;
    return {&files_[file], files_[file].cache.RecordAt(example - starts_[file])};
  }

  const Objective objective_;
  const int64_t length_;
  std::vector<Source> files_;
  std::vector<int64_t> starts_ = {0};
  bool uniform_ = true;
  Tally tally_;
  Checksum checksum_;
  mutable std::atomic<const Source*> damaged_ = nullptr;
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
  StatusOr<std::string> Reference(int64_t example) const override {
    return all_->Reference(Within(example));
  }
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
    if (all.size() > kMaxFiles)
      return Invalid("it names over {} files, which is the limit", kMaxFiles);
  }
  return all;
}

bool IsJsonLines(const DataOptions& options, const Path& path) {
  if (!options.format.empty()) return options.format == "jsonl";
  std::string name = Lowercase(path.filename().string());
  if (name.ends_with(".gz")) name.resize(name.size() - 3);
  return name.ends_with(".jsonl") || name.ends_with(".json") || name.ends_with(".ndjson");
}

// One that cannot be read is not, so that its reader says why.
bool IsEmpty(const Path& path) {
  StatusOr<TextReader> reader = TextReader::Open(path);
  std::string head;
  return reader.ok() && reader->Read(head).ok() && head.empty();
}

// Jobs that write shards often leave an empty one. An empty file that is named by itself is more
// likely a mistake.
StatusOr<std::vector<Path>> ExpandWithoutEmpty(const Sandbox& sandbox, const CorpusFiles& files,
                                               std::vector<std::string>& notes) {
  std::vector<Path> kept;
  std::vector<Path> skipped;
  for (const std::string& pattern : files.patterns) {
    HS_ASSIGN_OR_RETURN(const std::vector<Path> paths, ExpandAll(sandbox, {pattern}));
    const size_t before = kept.size();
    for (const Path& path : paths) (IsEmpty(path) ? skipped : kept).push_back(path);
    if (kept.size() == before) return Invalid("{} is empty", paths.front().string());
    if (kept.size() > kMaxFiles)
      return Invalid("it names over {} files, which is the limit", kMaxFiles);
  }
  if (!skipped.empty())
    notes.push_back(fmt::format("{}: skipped {}, {} empty", files.key, skipped[0].string(),
                                skipped.size() == 1
                                    ? "which is"
                                    : fmt::format("and {} more, which are", skipped.size() - 1)));
  return kept;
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
  if (!tally.unused_fields.empty())
    notes.push_back(fmt::format(
        "{}: the model sees nothing of the field{} `{}`; {}", key,
        tally.unused_fields.size() == 1 ? "" : "s", fmt::join(tally.unused_fields, "`, `"),
        tally.chats > 0 ? "move what it is to see into the `content` of a message"
                        : "data.text_field and data.target_field name what it is to see, and a "
                          "plus joins fields"));
  if (tally.chats > 0 && (*options.codec)->chat.ok() && (*options.codec)->chat->turn_ends().empty())
    notes.push_back(
        fmt::format("{}: the chat template ends no turn with a token of its own, so the model will "
                    "not learn to stop; have the template write eos_token after each answer",
                    key));
}

Status CheckIsReadNatively(const Sandbox& sandbox, const std::string& source) {
  if (NamesRemoteData(source, sandbox.volume))
    return AsUnsupported(Invalid("{} is not a file here, but may be {}", source,
                                 IsUrl(source) ? "downloaded" : "a data set on the hub"));
  HS_ASSIGN_OR_RETURN(const Path path, sandbox.LocateInput(source));
  std::error_code error;
  return std::filesystem::is_directory(path, error)
             ? AsUnsupported(Invalid("{} is a folder", path.string()))
             : OkStatus();
}

StatusOr<SharedExamples> OpenPrepared(const DataOptions& options, const std::vector<Path>& paths,
                                      Tally& tally) {
  auto records = std::make_shared<Records>(options);
  for (const Path& path : paths) {
    if (!TokenCache::IsPrepared(path))
      return Invalid("{} is not from `halfstep prepare`, and cannot be mixed with files that are",
                     path.string());
    HS_ASSIGN_OR_RETURN(TokenCache cache,
                        TokenCache::OpenPrepared(path, options.vocabulary, *options.progress));
    const Preparation& made = cache.preparation();
    if (made.task != TaskOf(options.objective) || made.sequence_length != options.sequence_length ||
        made.vocabulary > options.vocabulary)
      return Invalid(
          "{} was prepared for {} with a data.sequence_length of {} and ids below {}, but this job "
          "has {}, {} and {}",
          path.string(), made.task, made.sequence_length, made.vocabulary,
          TaskOf(options.objective), options.sequence_length, options.vocabulary);
    records->Add(path, std::move(cache));
  }
  tally.Add(records->tally());
  if (records->size() == 0) return Invalid("it has no sample to learn from");
  return records;
}

StatusOr<SharedExamples> OpenFiles(const DataOptions& options, const CorpusFiles& files,
                                   CorpusFindings& findings) {
  // Parallel text goes file for file, so none may be left out.
  HS_ASSIGN_OR_RETURN(const std::vector<Path> paths,
                      files.translations.empty()
                          ? ExpandWithoutEmpty(options.sandbox, files, findings.notes)
                          : ExpandAll(options.sandbox, files.patterns));
  HS_ASSIGN_OR_RETURN(const std::vector<Path> translations,
                      ExpandAll(options.sandbox, files.translations));
  if (translations.empty() && std::ranges::any_of(paths, &TokenCache::IsPrepared))
    return OpenPrepared(options, paths, findings.tally);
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
    return AsUnsupported(
        Invalid("{} is JSON Lines and {} is not, and the two cannot be mixed; give them one form",
                lines->string(), other->string()));
  const bool names_fields = !(options.text_field + options.target_field).empty();
  if (lines == paths.end() && !parallel && !translates && !names_fields)
    return OpenTextWindows(options, paths, findings.tally);
  for (const std::vector<Path>* side : {&paths, &translations}) {
    for (const Path& path : options.format == "text" ? std::vector<Path>() : *side)
      HS_RETURN_IF_ERROR(CheckFileKind(path, parallel ? ReadAs::kPlainText : ReadAs::kJsonLines));
  }
  if (lines == paths.end() && names_fields)
    return Invalid(
        "data.text_field and data.target_field name columns, but {} is read as plain text; if it "
        "has rows, set data.format to csv, tsv or jsonl",
        paths[0].string());
  if (lines == paths.end() && !parallel)
    return Invalid("a model that translates needs JSON Lines, or {}_targets", files.key);
  if (parallel && NamesTokenFiles(options.format))
    return Invalid("parallel text cannot be token files, which have no lines");

  auto records = std::make_shared<Records>(options);
  for (size_t i = 0; i < paths.size(); ++i) {
    HS_ASSIGN_OR_RETURN(TokenCache cache,
                        parallel ? Tokenize(options, TextForm::kParallel, paths[i], translations[i])
                                 : Tokenize(options, TextForm::kJsonLines, paths[i]));
    records->Add(paths[i], std::move(cache));
  }
  Describe(options, *records, files.key, findings.notes);
  findings.tally.Add(records->tally());
  // To a model of bytes, these other names of JSON Lines used to mean plain text.
  if (!parallel && (*options.codec)->tokenizer.is_bytes() && options.format.empty() &&
      Lowercase(paths[0].filename().string()).find(".jsonl") == std::string::npos)
    ++findings.tally.reread;
  if (records->size() > 0) return records;
  return Invalid("it has no sample to learn from{}",
                 records->tally().too_long > 0 ? "; raise data.sequence_length" : "");
}

}  // namespace

StatusOr<SharedExamples> OpenCorpus(const DataOptions& options, const CorpusFiles& files,
                                    CorpusFindings& findings) {
  for (const std::string& source : files.patterns)
    HS_RETURN_IF_ERROR(Annotate(CheckIsReadNatively(options.sandbox, source), files.key));
  StatusOr<SharedExamples> examples = OpenFiles(options, files, findings);
  if (examples.ok() || absl::IsResourceExhausted(examples.status())) return examples;
  return InvalidFor(examples.status(), "{}: {}", files.key, Message(examples.status()));
}

std::optional<Path> FindSharedFile(const Sandbox& sandbox, const CorpusFiles& one,
                                   const CorpusFiles& other) {
  std::set<std::pair<dev_t, ino_t>> seen;
  for (const CorpusFiles* files : {&one, &other}) {
    for (const Path& path : ExpandAll(sandbox, files->patterns).value_or(std::vector<Path>())) {
      struct stat info{};
      if (stat(path.c_str(), &info) != 0 || info.st_size == 0) continue;
      if (files == &one) seen.emplace(info.st_dev, info.st_ino);
      if (files == &other && seen.contains({info.st_dev, info.st_ino})) return path;
    }
  }
  return std::nullopt;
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
