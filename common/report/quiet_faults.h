#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/spec/json.h"

namespace halfstep {

// The part of `halfstep explain` that is about spikes, wrong arithmetic, slow or frozen workers and
// lost shards.
class QuietFaults {
 public:
  // Events must come in the history's order.
  void Add(const v1::Event& event);

  // Adds what happened to `lines`.
  void Describe(std::vector<std::string>& lines) const;
  // Adds what to change to `advice`.
  void Advise(std::vector<std::string>& advice) const;
  // Adds the same to the report for --json.
  void AddTo(Json& json) const;

 private:
  // "diverging", "bad batch", "unstable" if it recovers from spike after spike, or "undecided".
  std::string Diagnosis() const;

  int64_t spikes_ = 0;
  int64_t episodes_ = 0;
  std::optional<v1::SpikeEvent> first_spike_;  // Of the latest episode.
  int64_t episode_spikes_ = 0;
  bool is_open_ = false;  // The latest episode has not recovered, or been rolled back.
  bool rolled_back_ = false;
  std::optional<v1::SpikeOutcomeEvent> outcome_;  // Of the latest episode.
  int64_t miscalculations_ = 0;
  v1::MiscalculationEvent last_miscalculation_;
  int64_t freezes_ = 0;
  v1::FrozenWorkerEvent last_freeze_;
  int64_t lost_shards_ = 0;
  v1::LostShardEvent last_lost_shard_;
  std::map<std::string, v1::StragglerEvent> stragglers_;  // As they were named.
  std::map<std::string, std::string> straggler_fates_;    // The latest action.
};

}  // namespace halfstep
