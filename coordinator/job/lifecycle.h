#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "common/status.h"
#include "halfstep/store/v1/job_record.pb.h"

namespace halfstep::coordinator {

// Owns a job's public state with its reason, and the commands that wait for a barrier.
//
//   Queued -> Starting -> Running -> Stopping -> Paused or Ended
//
// A job goes back to Starting for each new generation, and to Queued when it has too few workers. A
// resume takes it from Paused or Ended to Queued.
//
// Invariant: a job that is paused or has ended has no command pending and no ending owed.
class Lifecycle {
 public:
  enum class State : uint8_t {
    kQueued,    // It waits for workers.
    kStarting,  // A generation is forming.
    kRunning,
    kStopping,  // It is to be paused or to end, once its last files are written.
    kPaused,
    kEnded,
  };
  // A command that is carried out at a barrier.
  enum class Command : uint8_t { kCancel, kPause, kCheckpoint, kExport };

  // How a job is to stop.
  struct Ending {
    v1::StateEvent event;
    bool invalid = false;  // Its own settings or data are to blame.
  };

  // Takes its part of a stored or a new record.
  explicit Lifecycle(const store::v1::JobRecord& record);
  // Overwrites its part of `record`.
  void WriteTo(store::v1::JobRecord& record) const;
  // An error that names the invariant, if one is broken.
  Status CheckInvariants() const;

  State state() const;
  // The state that the API shows, which does not tell Stopping from the state before it.
  v1::JobState public_state() const { return public_state_; }
  // Why the job waits, or why it failed.
  const std::string& reason() const { return reason_; }
  // Whether the job is paused or has ended.
  bool stopped() const;
  // Whether `command` has been accepted and not yet carried out.
  bool Pending(Command command) const { return (pending_ & Bit(command)) != 0; }
  // The checkpoint that the pending export is to be made from, if its command named one.
  std::optional<int64_t> export_step() const {
    return Pending(Command::kExport) ? export_step_ : std::nullopt;
  }
  // Set from when the job's end is decided until its last files are written.
  const std::optional<Ending>& ending() const { return ending_; }
  // Whether the job fails for weights that look broken, which no resume is to start from.
  bool doubts_weights() const { return doubts_weights_; }
  // Refuses a command for the job `id` if the job has ended or is about to.
  Status CheckOpenToCommands(const std::string& id) const;
  // The state to stop in, if a command or the job's end asks for one.
  std::optional<v1::StateEvent> OwedStop() const;

  // Returns whether the job was in another state.
  bool Enter(const v1::StateEvent& event);
  // Sets the reason for the state that the job is in.
  void Explain(std::string reason) { reason_ = std::move(reason); }
  // Accepts a command. A job that has stopped returns to its state after an export.
  void Request(Command command);
  // Says which checkpoint the export that was just accepted is to be made from, if any.
  void ChooseExportStep(std::optional<int64_t> step) { export_step_ = step; }
  // Forgets a command that has been carried out, or cannot be.
  void Clear(Command command) { pending_ &= ~Bit(command); }
  // Decides the job's end. An export that was pending is dropped.
  void BeginEnding(Ending ending);
  // Says whether the failure that is about to be decided is the weights' fault.
  void SetDoubtsWeights(bool doubts) { doubts_weights_ = doubts; }
  // Forgets all commands and the ending, just before the job enters the state of OwedStop.
  void FinishStopping();
  // Forgets why the job ended, as it is resumed.
  void Reopen() { invalid_ = false; }

 private:
  static unsigned Bit(Command command) { return 1U << static_cast<unsigned>(command); }

  v1::JobState public_state_;
  std::string reason_;
  bool invalid_;
  unsigned pending_ = 0;  // A bit for each Command.
  std::optional<int64_t> export_step_;
  std::optional<Ending> ending_;
  bool doubts_weights_;
};

}  // namespace halfstep::coordinator
