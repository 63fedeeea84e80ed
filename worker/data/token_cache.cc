#include "worker/data/token_cache.h"

#include <absl/cleanup/cleanup.h>
#include <absl/time/clock.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstddef>

#include "worker/data/cache_folder.h"

namespace halfstep {
namespace {

constexpr int64_t kWordBytes = sizeof(int32_t);
constexpr int64_t kRecordBytes = sizeof(Record);

constexpr int64_t kCopyBytes = 1 << 20;

Status AppendFile(const Path& from, absl::FunctionRef<Status(std::span<const std::byte>)> write) {
  HS_ASSIGN_OR_RETURN(const File file, File::OpenToRead(from));
  HS_ASSIGN_OR_RETURN(const int64_t size, file.Size());
  std::vector<std::byte> block;
  for (int64_t offset = 0; offset < size; offset += kCopyBytes) {
    block.resize(std::min(kCopyBytes, size - offset));
    HS_RETURN_IF_ERROR(file.ReadAt(offset, block));
    HS_RETURN_IF_ERROR(write(block));
  }
  return OkStatus();
}

}  // namespace

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Tally, cut, cut_tokens, empty, too_long, chats, reread,
                                   unused_fields, added_tokens)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Preparation, task, sequence_length, vocabulary, windows)

bool TokenCache::IsPrepared(const Path& path) {
  const StatusOr<File> file = File::OpenToRead(path);
  const int64_t size = file.ok() ? file->Size().value_or(0) : 0;
  std::array<char, 8> end{};
  return size >= std::ssize(end) &&
         file->ReadAt(size - std::ssize(end), std::as_writable_bytes(std::span(end))).ok() &&
         end == Footer().magic;
}

StatusOr<TokenCache> TokenCache::OpenPrepared(const Path& path, int64_t vocabulary,
                                              LoadProgress& progress) {
  return Load(path, vocabulary, progress, /*is_prepared=*/true);
}

StatusOr<TokenCache> TokenCache::Open(const Path& folder, const std::string& key,
                                      int64_t vocabulary, LoadProgress& progress,
                                      absl::FunctionRef<Status(Sink)> make) {
  const Path path = folder / (key + ".tokens");
  const Path lock_path = folder / (key + ".lock");
  const auto explain = [&](const Status& status) {
    return Error(status.code(),
                 "{}; set HALFSTEP_CACHE to a folder where the workers can keep tokenised text",
                 Message(status));
  };
  for (;; progress.Tick(), absl::SleepFor(absl::Milliseconds(20))) {
    if (StatusOr<TokenCache> cache = Load(path, vocabulary, progress); cache.ok()) return cache;
    if (const Status made = MakeFolders(folder); !made.ok()) return explain(made);
    const StatusOr<File> lock = File::Lock(lock_path);
    if (absl::IsAborted(lock.status())) continue;
    if (!lock.ok()) return explain(lock.status());
    // The lock's file stays unless the cache is there, so that no two ever write at once.
    if (!Load(path, vocabulary, progress).ok()) {
      if (const Status written = Write(path, make); !written.ok())
        return absl::IsInvalidArgument(written) ? written : explain(written);
    }
    RemoveTree(lock_path).IgnoreError();
    StatusOr<TokenCache> cache = Load(path, vocabulary, progress);
    HS_RETURN_IF_ERROR(PruneTokenCaches(folder));
    return cache;
  }
}

StatusOr<TokenCache> TokenCache::Load(const Path& path, int64_t vocabulary, LoadProgress& progress,
                                      bool is_prepared) {
  HS_ASSIGN_OR_RETURN(File file, File::OpenToRead(path));
  if (!is_prepared) MarkTokenCacheInUse(file);
  TokenCache cache;
  cache.is_prepared_ = is_prepared;
  cache.vocabulary_ = vocabulary;
  HS_ASSIGN_OR_RETURN(cache.file_, CheckedFile::Open(std::move(file)));
  const int64_t body = cache.file_.size() - static_cast<int64_t>(sizeof(Footer));
  if (body < 0) return cache.Damaged();
  Footer& footer = cache.footer_;
  HS_RETURN_IF_ERROR(cache.file_.Read(body, std::as_writable_bytes(std::span(&footer, 1))));
  const bool fits =
      footer.magic == Footer().magic && footer.version == Footer().version &&
      std::min({footer.words, footer.records, footer.tally_bytes}) >= 0 &&
      std::max({footer.words, footer.records, footer.tally_bytes}) <= body &&
      footer.words * kWordBytes + footer.records * kRecordBytes + footer.tally_bytes == body;
  if (!fits) return cache.Damaged();
  HS_RETURN_IF_ERROR(cache.Verify(progress));
  HS_ASSIGN_OR_RETURN(const std::string tally,
                      cache.file_.ReadUpTo(body - footer.tally_bytes, footer.tally_bytes));
  try {
    const nlohmann::json counts = nlohmann::json::parse(tally);
    counts.get_to(cache.tally_);
    if (is_prepared) cache.preparation_ = counts.at("prepared").get<Preparation>();
  } catch (const nlohmann::json::exception&) {
    return cache.Damaged();
  }
  return cache;
}

Status TokenCache::Verify(LoadProgress& progress) const {
  const int64_t covered =
      file_.size() - static_cast<int64_t>(sizeof(Footer) - offsetof(Footer, checksum));
  Checksum checksum;
  for (int64_t offset = 0; offset < covered; offset += kCopyBytes, progress.Tick()) {
    HS_ASSIGN_OR_RETURN(const std::string block,
                        file_.ReadUpTo(offset, std::min(kCopyBytes, covered - offset)));
    checksum.Add(std::as_bytes(std::span(block)));
  }
  return std::ranges::equal(checksum.Hex(), footer_.checksum) ? OkStatus() : Damaged();
}

Status TokenCache::Write(const Path& path, absl::FunctionRef<Status(Sink)> make) {
  const Path words_path = path.string() + ".partial";
  const Path records_path = path.string() + ".records";
  const absl::Cleanup remove = [&] {
    RemoveTree(words_path).IgnoreError();
    RemoveTree(records_path).IgnoreError();
  };
  HS_ASSIGN_OR_RETURN(File words, File::Create(words_path));
  HS_ASSIGN_OR_RETURN(File records, File::Create(records_path));
  Footer footer;
  Tally tally;
  Checksum checksum;
  const auto write = [&](std::span<const std::byte> bytes) {
    checksum.Add(bytes);
    return words.Write(bytes);
  };
  const auto add = [&](const TokenBlock& block) {
    std::vector<Record> placed = block.records;
    for (Record& record : placed) record.begin += footer.words;
    footer.words += std::ssize(block.words);
    footer.records += std::ssize(placed);
    tally.Add(block.tally);
    HS_RETURN_IF_ERROR(records.Write(std::as_bytes(std::span(placed))));
    return write(std::as_bytes(std::span(block.words)));
  };
  HS_RETURN_IF_ERROR(make(add));
  checksum.Hex().copy(footer.fingerprint.data(), footer.fingerprint.size());
  HS_RETURN_IF_ERROR(AppendFile(records_path, write));
  const std::string counts = nlohmann::json(tally).dump();
  footer.tally_bytes = std::ssize(counts);
  HS_RETURN_IF_ERROR(write(std::as_bytes(std::span(counts))));
  const std::span footer_bytes = std::as_bytes(std::span(&footer, 1));
  checksum.Add(footer_bytes.first(offsetof(Footer, checksum)));
  checksum.Hex().copy(footer.checksum.data(), footer.checksum.size());
  HS_RETURN_IF_ERROR(words.Write(footer_bytes));
  HS_RETURN_IF_ERROR(words.Sync());
  return ReplaceFile(words_path, path);
}

StatusOr<Record> TokenCache::RecordAt(int64_t index) const {
  Record record;
  const Status read = file_.Read(words() * kWordBytes + index * kRecordBytes,
                                 std::as_writable_bytes(std::span(&record, 1)));
  if (!read.ok()) return Damaged();
  return record;
}

Status TokenCache::Read(int64_t first_word, std::span<int32_t> out) const {
  const bool sound = first_word >= 0 && first_word <= words() - std::ssize(out) &&
                     file_.Read(first_word * kWordBytes, std::as_writable_bytes(out)).ok() &&
                     std::ranges::all_of(out, [&](int32_t token) {
                       return token >= 0 && IdIn(token) < vocabulary_;
                     });
  return sound ? OkStatus() : Damaged();
}

StatusOr<std::string> TokenCache::ReferenceOf(const Record& record) const {
  const int64_t first = std::clamp<int64_t>(
      std::clamp<int64_t>(record.begin, 0, words()) + record.tokens, 0, words());
  StatusOr<std::string> text = file_.ReadUpTo(
      first * kWordBytes, std::min(record.reference_bytes, (words() - first) * kWordBytes));
  return text.ok() ? text : Damaged();
}

Status TokenCache::Damaged() const {
  if (is_prepared_)
    return Invalid(
        "{} is damaged, or is from a later release; make it again with `halfstep prepare`",
        file_.path().string());
  return Invalid("the token cache {} is damaged; resume the job, and it will be made again",
                 file_.path().string());
}

}  // namespace halfstep
