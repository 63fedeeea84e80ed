#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "halfstep/worker/v1/messages.pb.h"

namespace halfstep::protocol {

// Effects, to be carried out in order.
struct Settle {  // Apply the gradient that is held, or discard it.
  worker::v1::Decision decision;
};
struct Run {  // Answered by OnFinished.
  worker::v1::Plan plan;
};
struct Reply {
  worker::v1::Report report;
};
struct Leave {};  // Stop waiting for the generation's other members.
struct Drop {};   // Stop waiting for the other members, and forget the job.

using Effect = std::variant<Settle, Run, Reply, Drop, Leave>;

// The worker's side of the protocol. It is pure: an event in, effects out. However messages are
// repeated or delayed, a task runs once, and a decision is only ever applied to its own gradient.
class Session {
 public:
  std::vector<Effect> OnDirective(const worker::v1::Directive& directive);
  std::vector<Effect> OnFinished(worker::v1::Report report);
  // A good replica is kept. The caller must not pass on the end of a task from before this.
  std::vector<Effect> OnDisconnected();

  // For Hello: what it has kept, if anything.
  std::optional<worker::v1::RejoinInfo> rejoin_info() const;
  // Whether a job counts on it.
  bool is_member() const { return task_ && task_->generation() > 0; }

  // Whether an entry is for the generation that this worker is in.
  bool Wants(const worker::v1::RendezvousEntry& entry) const;

  bool IsRunning(const worker::v1::TaskId& task) const;

 private:
  bool Follows(const worker::v1::Plan& plan) const;
  bool WasReleased(const worker::v1::TaskId& task) const;
  Drop Forget();

  std::map<std::string, int64_t> released_;   // By job, the last generation that is over for it.
  std::optional<worker::v1::TaskId> task_;    // The latest.
  std::optional<worker::v1::Report> report_;  // On that task, once it has ended.
  bool holds_gradient_ = false;               // From that task.
  // Of the last FormTask.
  int32_t rank_ = 0;
  int32_t size_ = 0;
  google::protobuf::RepeatedField<int32_t> shards_;
  std::optional<worker::v1::ProgressRecord>
      progress_record_;  // Set while the replica has its weights.
  std::optional<worker::v1::ProgressRecord>
      promised_;  // Which it will have if the FormTask in hand succeeds.
};

}  // namespace halfstep::protocol
