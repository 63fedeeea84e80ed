#pragma once

#include <string>

#include "common/sandbox.h"
#include "coordinator/job/auditor.h"
#include "coordinator/job/barrier.h"
#include "coordinator/job/checkpointer.h"
#include "coordinator/job/consistency_checker.h"
#include "coordinator/job/drill_master.h"
#include "coordinator/job/engine_selector.h"
#include "coordinator/job/exporter.h"
#include "coordinator/job/history.h"
#include "coordinator/job/lifecycle.h"
#include "coordinator/job/pace_monitor.h"
#include "coordinator/job/planner.h"
#include "coordinator/job/progress.h"
#include "coordinator/job/rejoin_wait.h"
#include "coordinator/job/restorer.h"
#include "coordinator/job/settings.h"
#include "coordinator/job/time_account.h"
#include "coordinator/job/watchdog.h"
#include "coordinator/training/layer_norms.h"

namespace halfstep::coordinator {

// All of a job's state, as parts that each own their piece of it. No part refers to another, and
// none emits an effect. What spans several parts is only asked here, and is changed by a
// Transaction.
//
// Invariants, beyond each part's own:
// - An export is written, or a snapshot taken, only while its task is open.
// - A job that has stopped has no members, no open task and no weights.
// - A generation that is not stale has a training state to plan from.
struct JobParts {
  // From a stored or a new `record`, which has its submit time.
  JobParts(const store::v1::JobRecord& record, worker::v1::ProgressRecord progress_record,
           const Sandbox& job_sandbox);
  // Overwrites all of `record` that the parts own, except what the History does.
  void WriteTo(store::v1::JobRecord& record) const;
  // As WriteTo, without the specs, which are slow to copy at every step.
  void WriteAllButSettingsTo(store::v1::JobRecord& record) const;
  // An error that names an invariant of the job or of a part, if one is broken. Call it between
  // events.
  Status CheckInvariants() const;

  // The job's resolved spec.
  const v1::JobSpec& spec() const { return settings.spec(); }
  // The steps that the current weights have had.
  int64_t step() const { return progress.step(); }
  // The job's workers, by rank.
  const std::vector<Member>& members() const { return membership.members(); }
  // The members that have ranks. Only while the generation is not stale.
  std::span<const Member> ranks() const { return std::span(members()).first(membership.ranks()); }
  // The training state. Only while the progress is active.
  TrainingView training() const { return progress.View(spec()); }
  // Whether the members have every part of the current state between them.
  bool holds_state() const { return membership.HoldsState(progress.weights()); }
  // Whether a member's replica has the current weights.
  bool IsCurrent(const Member& member) const { return member.Has(progress.weights()); }
  // What the planner decides from.
  JobFacts Facts() const;

  const std::string id;
  const std::string owner;
  const bool has_own_workers;  // As in the Job message.
  const bool has_new_folder;   // As in JobRecord.
  const Sandbox sandbox;
  const JobFolder folder;

  Lifecycle lifecycle;
  Settings settings;
  EngineSelector engine;
  History history;
  Membership membership;
  RejoinWait rejoin;
  Barrier barrier;
  Watchdog watchdog;
  Progress progress;
  Checkpointer checkpointer;
  CheckpointIndex checkpoints;
  Restorer restorer;
  Exporter exporter;
  ConsistencyChecker consistency;
  Auditor auditor;
  LayerNorms layers;
  PaceMonitor paces;
  DrillMaster drills;
  TimeAccount time;
  bool suspended = false;  // The coordinator is shutting down, so the job only saves its steps.
};

}  // namespace halfstep::coordinator
