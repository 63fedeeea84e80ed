#include "worker/data/text_windows.h"

#include <algorithm>

#include "worker/data/byte_text.h"

namespace halfstep {
namespace {

constexpr size_t kMostFiles = 50'000;  // Each is one of the 65,530 mappings that Linux allows.

class TextWindows final : public Dataset {
 public:
  Status Open(const TextSource& source) {
    length_ = source.sequence_length;
    for (const std::string& pattern : source.patterns) {
      HS_ASSIGN_OR_RETURN(const std::vector<Path> paths, source.sandbox.Expand(pattern));
      if (files_.size() + paths.size() > kMostFiles)
        return Invalid("it names over {} files, which is the limit", kMostFiles);
      for (const Path& path : paths) {
        HS_ASSIGN_OR_RETURN(ByteText text, ByteText::Open(path, source.vocabulary, checksum_));
        starts_.push_back(starts_.back() + text.size());
        files_.push_back(std::move(text));
      }
    }
    if (size() > 0) return OkStatus();
    return Invalid(
        "the text has {} tokens, which is shorter than one window of {} and the token after it; "
        "add text or lower data.sequence_length",
        starts_.back(), length_);
  }

  int64_t size() const override { return (starts_.back() - 1) / length_; }
  std::string fingerprint() const override { return checksum_.Hex(); }
  int64_t CountTargets(int64_t /*sample*/) const override { return length_; }

  Status Append(int64_t sample, uint64_t key, HostBatch& batch) const override {
    batch.scratch.resize(length_ + 1);
    HS_RETURN_IF_ERROR(Read(sample * length_, batch.scratch));
    batch.AppendShifted(batch.scratch, key);
    return OkStatus();
  }

  std::optional<SampleLocation> Locate(int64_t sample) const override {
    const int64_t file = FileAt(sample * length_);
    return SampleLocation{files_[file].path(),
                          files_[file].OffsetOf(sample * length_ - starts_[file])};
  }

 private:
  int64_t FileAt(int64_t token) const {
    return std::ranges::upper_bound(starts_, token) - starts_.begin() - 1;
  }

  Status Read(int64_t first, std::span<int32_t> out) const {
    for (int64_t file = FileAt(first); !out.empty(); ++file) {
      const int64_t count = std::min(std::ssize(out), starts_[file + 1] - first);
      HS_RETURN_IF_ERROR(files_[file].Read(first - starts_[file], out.first(count)));
      out = out.subspan(count);
      first += count;
    }
    return OkStatus();
  }

  int64_t length_ = 0;
  std::vector<ByteText> files_;
  std::vector<int64_t> starts_ = {0};  // Each file's first token, then the end.
  Checksum checksum_;
};

}  // namespace

StatusOr<std::unique_ptr<Dataset>> OpenTextWindows(const TextSource& source) {
  auto windows = std::make_unique<TextWindows>();
  if (const Status status = windows->Open(source); !status.ok())
    return Invalid("{}: {}", source.key, Message(status));
  return windows;
}

}  // namespace halfstep
