#include "worker/data/tokenize.h"

#include <absl/cleanup/cleanup.h>
#include <absl/time/clock.h>

#include <algorithm>
#include <deque>
#include <thread>

#include "common/host.h"
#include "common/text.h"

namespace halfstep {
namespace {

// Raise it with any change to what the same file and options give.
constexpr int kTokenizingVersion = 3;
constexpr size_t kTaskBytes = 128 << 10;
// Tokenising a line takes many times its size, so long lines do not share a round.
constexpr size_t kRoundBytes = 16 << 20;
constexpr int kTasksPerThread = 4;
constexpr int kMaxThreads = 32;

struct TokenizingTask {
  std::vector<Piece> pieces;
  size_t bytes = 0;
  TokenBlock block;
  Status status;
};

StatusOr<std::string> KeyFor(const DataOptions& options, TextForm form,
                             std::initializer_list<Path> paths) {
  std::string key = fmt::format("{} {} {} {}", kTokenizingVersion, static_cast<int>(form),
                                (*options.codec)->fingerprint, options.vocabulary);
  if (form != TextForm::kStream) {
    key += nlohmann::json::array({options.objective, options.sequence_length, options.token_types,
                                  options.text_field, options.target_field,
                                  options.keeps_references, options.cuts_pairs})
               .dump();
  }
  for (const Path& path : paths) {
    if (path.empty()) continue;
    HS_ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
    HS_ASSIGN_OR_RETURN(const std::string checksum,
                        ChecksumOf(file, [&] { options.progress->Tick(); }));
    key += checksum;
  }
  return ChecksumOf(key);
}

// Reads a few tasks for each thread, runs them, and passes them on in order. So memory is bounded.
class Tokenizing {
 public:
  Tokenizing(const DataOptions& options, TextForm form, Path path, TextPieces pieces)
      : options_(options),
        form_(form),
        path_(std::move(path)),
        pieces_(std::move(pieces)),
        cutter_((*options.codec)->tokenizer) {
    for (int thread = 0; thread < std::min(UsableCores(), kMaxThreads); ++thread)
      makers_.emplace_back(options, form);
  }

  Status Run(TokenCache::Sink sink) {
    const absl::Cleanup fall_silent = [&] { options_.progress->Say(""); };
    while (!ended_) {
      std::vector<TokenizingTask> tasks;
      for (size_t bytes = 0;
           !ended_ && tasks.size() < kTasksPerThread * makers_.size() && bytes < kRoundBytes;
           bytes += tasks.back().bytes)
        HS_RETURN_IF_ERROR(Fill(tasks.emplace_back()));
      Work(tasks);
      for (const TokenizingTask& task : tasks) {
        if (!task.status.ok())
          return InvalidFor(task.status, "{} {}", path_.string(), Message(task.status));
        HS_RETURN_IF_ERROR(sink(task.block));
      }
      Report();
    }
    return sink({.tally = {.reread = pieces_.irregular() ? 1 : 0}});
  }

 private:
  Status Fill(TokenizingTask& task) {
    while (task.bytes < kTaskBytes && !ended_) {
      HS_ASSIGN_OR_RETURN(std::optional<Piece> piece, form_ == TextForm::kStream
                                                          ? pieces_.NextRun(cutter_)
                                                          : pieces_.NextLine());
      ended_ = !piece;
      if (piece) task.bytes += sizeof(Piece) + piece->text.size() + piece->translation.size();
      if (piece) task.pieces.push_back(*std::move(piece));
    }
    return OkStatus();
  }

  void Work(std::vector<TokenizingTask>& tasks) {
    std::atomic<size_t> next = 0;
    std::vector<std::jthread> threads(std::min(makers_.size(), tasks.size()));
    for (size_t thread = 0; thread < threads.size(); ++thread) {
      threads[thread] = std::jthread([&, thread] {
        for (size_t index = next++; index < tasks.size();
             index = next++, options_.progress->Tick()) {
          TokenizingTask& task = tasks[index];
          for (auto piece = task.pieces.begin(); piece != task.pieces.end() && task.status.ok();
               ++piece)
            task.status = makers_[thread].Add(*piece, task.block);
        }
      });
    }
  }

  void Report() {
    if (absl::Now() < next_report_) return;
    next_report_ = absl::Now() + absl::Seconds(3);
    std::error_code error;
    const auto size =
        static_cast<double>(std::max<uintmax_t>(1, std::filesystem::file_size(path_, error)));
    options_.progress->Say(fmt::format("tokenising {}: {:.0f}% of {}", path_.filename().string(),
                                       100 * static_cast<double>(pieces_.bytes_read()) / size,
                                       FormatBytes(size)));
  }

  const DataOptions& options_;
  const TextForm form_;
  const Path path_;
  TextPieces pieces_;
  text::Encoder cutter_;
  std::deque<ExampleMaker> makers_;
  bool ended_ = false;
  absl::Time next_report_ = absl::Now() + absl::Seconds(1);
};

}  // namespace

StatusOr<TokenCache> Tokenize(const DataOptions& options, TextForm form, const Path& path,
                              const Path& translations) {
  HS_RETURN_IF_ERROR(options.codec.status());
  HS_ASSIGN_OR_RETURN(const std::string key, KeyFor(options, form, {path, translations}));
  return TokenCache::Open(
      options.cache, key, options.vocabulary, *options.progress, [&](TokenCache::Sink sink) {
        HS_ASSIGN_OR_RETURN(TextPieces pieces, TextPieces::Open(path, translations));
        HS_RETURN_IF_ERROR(Tokenizing(options, form, path, std::move(pieces)).Run(sink));
        // Or the cache would hold one text under the name of another.
        HS_ASSIGN_OR_RETURN(const std::string key_now, KeyFor(options, form, {path, translations}));
        return key_now == key ? OkStatus()
                              : Invalid(
                                    "{} was changed while the job was reading it; start the job "
                                    "again when the file is complete",
                                    path.string());
      });
}

}  // namespace halfstep
