#pragma once

#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "common/spec/parallel_rank.h"
#include "coordinator/effects.h"

namespace halfstep::coordinator {

// A task's place in its job. The default comes before all tasks.
struct WeightVersion {
  int64_t generation = 0;
  int64_t sequence = 0;

  static WeightVersion Of(const worker::v1::TaskId& task) {
    return {task.generation(), task.sequence()};
  }
  bool operator==(const WeightVersion&) const = default;
  bool After(const WeightVersion& other) const {
    return std::pair(generation, sequence) > std::pair(other.generation, other.sequence);
  }
};

// The workers of one job, the weights that each has, and the barrier that they meet at after every
// task.
class Crew {
 public:
  struct Member {
    WorkerId id = 0;
    std::string name;
    std::string node;
    WeightVersion weights;   // The task that made its replica's.
    WeightVersion gradient;  // The attempt that it came back with, undecided.
    bool leaving = false;    // At the first barrier at which that loses nothing.
    ParallelRank role;       // In which it got its replica.
  };

  // A task that every rank has reported on, or that one of them has failed.
  struct Outcome {
    worker::v1::Plan plan;
    absl::Duration elapsed;
    std::vector<worker::v1::Report> reports;  // By rank.
    Status error;
    int error_rank = 0;
    // It formed a generation in which the ranks that were not current were to copy the state.
    bool copies_from_peers = false;
  };

  // `job` and its `progress record` must outlive this. The progress record says which weights are
  // current.
  Crew(const v1::Job& job, const worker::v1::ProgressRecord& progress_record)
      : job_(job), progress_record_(progress_record) {
    task_.set_job_id(job.id());
  }

  // By rank, followed by those who have none: they joined since the generation formed, or are too
  // few for a lane, or wait for the shards to be cut anew.
  const std::vector<Member>& members() const { return members_; }
  bool IsCurrent(const Member& member) const;
  // Whether the last update, if it were sent again, would make it current.
  bool MissedUpdate(const Member& member) const;
  // Whether each part of the state is with a current member; or with one that is not leaving.
  bool holds_state() const { return Covers(/*with_leavers=*/true); }
  bool stayers_hold_state() const { return Covers(/*with_leavers=*/false); }
  // How many ranks a generation would have now.
  int64_t seats() const;
  bool busy() const { return barrier_.has_value(); }
  // Whether a new generation must form before any other task.
  bool changed() const { return changed_; }
  bool has_formed() const { return task_.generation() > 0; }
  worker::v1::TaskId next_task() const;
  worker::v1::TaskId FirstTaskOf(int64_t generation) const;

  void Add(Member member);
  void MarkLeaving(WorkerId id);
  // Cuts short the task in hand, if the worker had a part in it.
  void Remove(WorkerId id);
  // Likewise, and tells them that the job is done with them.
  void Release(Context& context, const std::vector<WorkerId>& ids, int64_t generation);
  std::vector<WorkerId> TakeReleased() { return std::exchange(released_, {}); }
  // Cuts short the task in hand, and ends the generation.
  void Disband();

  // Opens a generation. Unless a member holds the state, they all load it from where `form` says.
  void Form(Context& context, int64_t generation, worker::v1::FormTask form);
  // It has formed: all ranks but the `stale` ones have the progress record's weights.
  void SetCurrent(const std::vector<int>& stale);
  void Start(Context& context, worker::v1::Plan plan);

  // The decision goes out with the progress record and the next plan, or without one at
  // FlushDecision.
  void Decide(worker::v1::Decision decision);
  void FlushDecision(Context& context);
  // Sends the last update to the members that missed it.
  void CatchUp(Context& context);

  // A stale or repeated report changes nothing.
  std::optional<Outcome> OnReport(absl::Time now, WorkerId from, worker::v1::Report report);
  void Relay(Context& context, WorkerId from, const worker::v1::RendezvousEntry& entry) const;

  void OnHeartbeat(WorkerId from, const worker::v1::Heartbeat& heartbeat);
  // Returns how long it is since any member began, got on with or ended a task.
  absl::Duration Pass(absl::Duration elapsed) { return idle_ += elapsed; }
  // Of the task in hand: the ranks that have neither reported nor are waiting for their peers.
  std::vector<Member> Stragglers() const;
  int64_t generation_size() const { return std::ssize(ranks_); }

 private:
  struct Barrier {
    Outcome outcome;
    absl::Time start;
    int64_t missing = 0;
  };
  struct Pulse {
    int64_t activity = 0;
    bool waiting = false;
  };

  bool Covers(bool with_leavers) const;
  // Puts the members in the order of their ranks, each current one in its own stage and shard.
  void Arrange(int size);
  // By stage: the first rank that is current, for each stage that also has one that is not.
  std::map<int, int> PeerRanks() const;
  // Of the generation.
  std::vector<WorkerId> Ids() const;
  // Sends `outgoing_`, and leaves it empty.
  void Direct(Context& context, std::vector<WorkerId> to);
  void SendRelease(Context& context, std::vector<WorkerId> to, int64_t generation);
  void OpenBarrier(absl::Time now, worker::v1::Plan& plan);

  const v1::Job& job_;
  const worker::v1::ProgressRecord& progress_record_;
  std::vector<Member> members_;
  std::unordered_map<WorkerId, int> ranks_;  // Of the generation.
  std::unordered_map<WorkerId, Pulse> pulses_;
  std::vector<WorkerId> released_;
  bool changed_ = true;
  worker::v1::TaskId task_;
  std::optional<Barrier> barrier_;
  absl::Duration idle_;
  worker::v1::Directive outgoing_;
};

}  // namespace halfstep::coordinator
