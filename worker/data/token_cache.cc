#include "worker/data/token_cache.h"

#include <absl/cleanup/cleanup.h>
#include <absl/time/clock.h>

#include <algorithm>

namespace halfstep {
namespace {

constexpr int64_t kWordBytes = sizeof(int32_t);
constexpr int64_t kRecordBytes = sizeof(Record);

Status AppendFile(const Path& from, File& to) {
  constexpr int64_t kCopyBytes = 1 << 20;
  HS_ASSIGN_OR_RETURN(const File file, File::OpenToRead(from));
  HS_ASSIGN_OR_RETURN(const int64_t size, file.Size());
  std::vector<std::byte> block;
  for (int64_t offset = 0; offset < size; offset += kCopyBytes) {
    block.resize(std::min(kCopyBytes, size - offset));
    HS_RETURN_IF_ERROR(file.ReadAt(offset, block));
    HS_RETURN_IF_ERROR(to.Write(block));
  }
  return OkStatus();
}

}  // namespace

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
    if (StatusOr<TokenCache> cache = Map(path, vocabulary); cache.ok()) return cache;
    if (const Status made = MakeFolders(folder); !made.ok()) return explain(made);
    const StatusOr<File> lock = File::Lock(lock_path);
    if (absl::IsAborted(lock.status())) continue;
    if (!lock.ok()) return explain(lock.status());
    // The lock's file stays unless the cache is there, so that no two ever write at once.
    if (!Map(path, vocabulary).ok()) {
      if (const Status written = Write(path, make); !written.ok())
        return absl::IsInvalidArgument(written) ? written : explain(written);
    }
    RemoveTree(lock_path).IgnoreError();
    return Map(path, vocabulary);
  }
}

StatusOr<TokenCache> TokenCache::Map(const Path& path, int64_t vocabulary) {
  HS_ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  HS_ASSIGN_OR_RETURN(const int64_t size, file.Size());
  const int64_t body = size - static_cast<int64_t>(sizeof(Footer));
  TokenCache cache;
  cache.vocabulary_ = vocabulary;
  HS_RETURN_IF_ERROR(file.ReadAt(std::max<int64_t>(body, 0),
                                 std::as_writable_bytes(std::span(&cache.footer_, 1))));
  HS_ASSIGN_OR_RETURN(cache.file_, MappedFile::Map(file));
  const Footer& footer = cache.footer_;
  const bool sound = footer.magic == Footer().magic && footer.version == Footer().version &&
                     std::min(footer.words, footer.records) >= 0 &&
                     std::max(footer.words, footer.records) <= body &&
                     footer.words * kWordBytes + footer.records * kRecordBytes == body;
  if (!sound) return cache.Damaged();
  return cache;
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
  Checksum checksum;
  const auto add = [&](const TokenBlock& block) {
    std::vector<Record> placed = block.records;
    for (Record& record : placed) record.begin += footer.words;
    footer.words += std::ssize(block.words);
    footer.records += std::ssize(placed);
    footer.tally.Add(block.tally);
    checksum.Add(std::as_bytes(std::span(block.words)));
    HS_RETURN_IF_ERROR(records.Write(std::as_bytes(std::span(placed))));
    return words.Write(std::as_bytes(std::span(block.words)));
  };
  HS_RETURN_IF_ERROR(make(add));
  checksum.Hex().copy(footer.fingerprint.data(), footer.fingerprint.size());
  HS_RETURN_IF_ERROR(AppendFile(records_path, words));
  HS_RETURN_IF_ERROR(words.Write(std::as_bytes(std::span(&footer, 1))));
  HS_RETURN_IF_ERROR(words.Sync());
  return ReplaceFile(words_path, path);
}

Record TokenCache::RecordAt(int64_t index) const {
  Record record;
  file_.Read(words() * kWordBytes + index * kRecordBytes,
             std::as_writable_bytes(std::span(&record, 1)));
  return record;
}

Status TokenCache::Read(int64_t first_word, std::span<int32_t> out) const {
  HS_RETURN_IF_ERROR(file_.CheckWhole());
  if (first_word < 0 || first_word > words() - std::ssize(out)) return Damaged();
  file_.Read(first_word * kWordBytes, std::as_writable_bytes(out));
  return std::ranges::all_of(out,
                             [&](int32_t token) { return token >= 0 && IdIn(token) < vocabulary_; })
             ? OkStatus()
             : Damaged();
}

std::string TokenCache::ReferenceOf(const Record& record) const {
  const int64_t first = std::clamp<int64_t>(
      std::clamp<int64_t>(record.begin, 0, words()) + record.tokens, 0, words());
  return file_.ReadUpTo(first * kWordBytes,
                        std::min(record.reference_bytes, (words() - first) * kWordBytes));
}

Status TokenCache::Damaged() const {
  return Invalid("{} is damaged; remove it, and it will be made again", file_.path().string());
}

}  // namespace halfstep
