#pragma once

#include <absl/time/time.h>

#include <cstdint>
#include <set>
#include <string>

#include "halfstep/v1/job.pb.h"
#include "halfstep/worker/v1/messages.pb.h"

namespace halfstep::coordinator {

// Brings `job` up to date with the next `event` of its history. The store calls this for the events
// that came after a job's record was last saved.
void ShowEvent(const v1::Event& event, v1::Job& job);

// `time` as the API has it.
google::protobuf::Timestamp ToTimestamp(absl::Time time);

// Owns the numbering of a job's events, and all that the API shows of them: the progress, the speed
// and the times. None of it needs a synced write, since the events themselves can restore it.
//
// Invariant: events are numbered from 1 without a gap.
class History {
 public:
  // Takes its part of a stored or a new job.
  explicit History(const v1::Job& job);
  // Overwrites its part of `job`.
  void WriteTo(v1::Job& job) const;

  // How far the job has come, by its events. After a crash it may be ahead of the weights.
  const v1::Progress& progress() const { return shown_.progress(); }
  // The step whose weights were last exported, or 0.
  int64_t exported_step() const { return shown_.exported_step(); }

  // Gives `event` its index, and the time `now` if it has none, and counts it.
  void Append(absl::Time now, v1::Event& event);
  // Notes the size of the model that a generation has loaded, and how many steps it is to train
  // for.
  void ShowModel(const worker::v1::Formed& formed, int64_t total_steps);
  // Updates the speed and the time that is left, which cover roughly the last 50 attempts. All of
  // them take time, but only applied ones count, so a job that skips every step shows no speed.
  void ObserveSpeed(const v1::AttemptEvent& attempt, int64_t steps_left);
  // Shows the `validation` of a checkpoint that the job has loaded.
  void ShowValidation(const v1::ValidationEvent& validation) {
    *shown_.mutable_progress()->mutable_validation() = validation;
  }
  // Shows where the job's time has gone.
  void ShowGoodput(const v1::Goodput& goodput) {
    *shown_.mutable_progress()->mutable_goodput() = goodput;
  }
  // Forgets the time that is left, which holds only while the job stays in its state.
  void ClearTimeLeft() { shown_.mutable_progress()->clear_seconds_left(); }
  // Whether a slow path is still to be warned of. Each gets one warning, and only the first few do.
  bool IsNewSlowPath(const std::string& what);

 private:
  v1::Job shown_;  // Only the fields that WriteTo copies are set.
  double seconds_ = 0;
  double steps_ = 0;
  double weight_ = 0;
  double tokens_ = 0;
  std::set<std::string> slow_paths_;
};

}  // namespace halfstep::coordinator
