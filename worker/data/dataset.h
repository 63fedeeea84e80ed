#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/random.h"
#include "common/status.h"

namespace halfstep {

// Sequences packed end to end, with one entry for each token.
struct HostTokens {
  std::vector<int32_t> ids;
  std::vector<int32_t> positions;
  std::vector<uint64_t> keys;
  std::vector<int32_t> offsets = {0};  // Where each sequence starts, then the end.

  // Appends `sequence` with positions from `first_position` on, and a random key for each token
  // that derives from `key`.
  void Append(std::span<const int32_t> sequence, uint64_t key, int32_t first_position = 0) {
    ids.insert(ids.end(), sequence.begin(), sequence.end());
    for (int32_t position = 0; position < std::ssize(sequence); ++position) {
      positions.push_back(first_position + position);
      keys.push_back(ChildKey(key, position));
    }
    offsets.push_back(static_cast<int32_t>(ids.size()));
  }

  // Removes all sequences, and keeps the memory for reuse.
  void Clear() {
    ids.clear();
    positions.clear();
    keys.clear();
    offsets.resize(1);
  }
};

// A micro-batch on the host.
struct HostBatch {
  HostTokens tokens;
  std::vector<int32_t> types;  // For a masked language model: one for each token.
  HostTokens source;           // For translation: a sequence for each of `tokens`.
  // The indices of the tokens that have a target. A dataset in which every token has one leaves
  // this empty; any other fills it for all its samples.
  std::vector<int32_t> scored;
  std::vector<int32_t> targets;
  std::vector<int32_t> scratch;  // For a dataset to read a sample into.

  // Adds a sequence that predicts each of `window`'s tokens from those before it.
  void AppendShifted(std::span<const int32_t> window, uint64_t key) {
    tokens.Append(window.first(window.size() - 1), key);
    targets.insert(targets.end(), window.begin() + 1, window.end());
  }

  // Removes all samples, and keeps the memory for reuse.
  void Clear() {
    tokens.Clear();
    types.clear();
    source.Clear();
    scored.clear();
    targets.clear();
  }
};

// Where a sample starts.
struct SampleLocation {
  std::string file;
  int64_t offset_bytes = 0;
  int64_t line = 0;  // From 1, in a file that has a sample to a line.
};

// Samples that can be read in any order. Reading changes nothing.
class Dataset {
 public:
  virtual ~Dataset() = default;

  // Returns the number of samples, which is at least 1.
  virtual int64_t size() const = 0;
  // Returns a hash that is equal for equal samples, wherever their files are.
  virtual std::string fingerprint() const = 0;

  // Returns how many targets of `sample` count towards the loss, which is at least 1.
  virtual int64_t CountTargets(int64_t sample) const = 0;
  // Returns how many tokens of `sample` the model reads. By default each has a target.
  virtual int64_t CountInputs(int64_t sample) const { return CountTargets(sample); }
  // Adds `sample` to `batch`. All that is random about the sample comes from `key`.
  virtual Status Append(int64_t sample, uint64_t key, HostBatch& batch) const = 0;
  // Returns where a sample starts, or nullopt if the samples come from no file.
  virtual std::optional<SampleLocation> Locate(int64_t /*sample*/) const { return std::nullopt; }
};

// A job's endless stream of samples: every epoch is a new permutation. What is at a position
// depends on the seed alone, and not on batches, workers or restarts.
class SampleStream {
 public:
  SampleStream(uint64_t seed, int64_t samples)
      : order_key_(ChildKey(seed, "order")),
        sample_key_(ChildKey(seed, "sample")),
        samples_(samples) {}

  // Returns the index of the sample at `position` in the stream.
  int64_t SampleAt(int64_t position) const {
    return Permute(ChildKey(order_key_, position / samples_), samples_, position % samples_);
  }
  // Returns the random key, for dropout and masking, of the sample at `position` in the stream.
  uint64_t KeyAt(int64_t position) const { return ChildKey(sample_key_, position); }

 private:
  uint64_t order_key_;
  uint64_t sample_key_;
  int64_t samples_;
};

}  // namespace halfstep
