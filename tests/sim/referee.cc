#include "tests/sim/referee.h"

#include <utility>

namespace halfstep::sim {

void Referee::OnSent(const worker::v1::Directive& directive) {
  if (directive.plan().has_form()) {
    const worker::v1::TaskId& task = directive.plan().id();
    Require(seats_.emplace(task.job_id(), task.generation(), directive.plan().form().rank()).second,
            "generation {} was announced twice", task.generation());
    generations_[task.job_id()] = task.generation();
    if (const worker::v1::FormTask& form = directive.plan().form();
        !form.keep_replica() && !form.has_peer_rank())
      first_wanted_[task.job_id()] = task.generation();
  }
  if (!directive.has_decision()) return;
  const worker::v1::TaskId& task = directive.decision().task();
  const std::string decision = directive.decision().SerializeAsString();
  const auto first =
      decisions_.try_emplace({task.job_id(), task.generation(), task.sequence()}, decision).first;
  Require(first->second == decision, "task {}.{} got two verdicts", task.generation(),
          task.sequence());
}

void Referee::OnReplica(const std::string& job, Weights weights) {
  weights.part = {};
  std::vector<Weights>& known = course_[{job, weights.step}];
  if (weights.corrupt || std::ranges::count(known, weights) > 0) return;
  Require(is_calm_ && (known.empty() || known.back().next_sample < weights.next_sample),
          "a replica of {} differs at step {}", job, weights.step);
  known.push_back(weights);
}

void Referee::OnUpdate(const v1::JobSpec& spec, const Weights& before, const Gradient& gradient,
                       const worker::v1::Decision& decision) {
  Require(!gradient.overflowed(), "an update that overflowed was applied");
  Require(!gradient.miscalculated, "a miscalculated gradient was applied");
  Require(decision.step() == before.step + 1, "step {} was applied after step {}", decision.step(),
          before.step);
  const bool skips =
      spec.loss_scale().on_overflow() == "skip" || spec.spikes().action() != "report";
  Require(gradient.samples == spec.batch().size() &&
              (skips ? gradient.first_sample >= before.next_sample
                     : gradient.first_sample == before.next_sample),
          "step {} did not count each sample once", decision.step());
}

void Referee::OnCommitted(const std::string& job, const Volume::Folder& folder) {
  const size_t files = folder.manifest ? folder.manifest->shards_size() : 1;
  Require(folder.files.size() == files, "a committed folder lacks a file");
  std::set<Part> parts;
  for (const auto& [name, weights] : folder.files) {
    parts.insert(weights.part);
    Require(!weights.corrupt, "corrupt weights were saved");
    Require(!folder.manifest || weights.step == folder.manifest->state().step(),
            "a checkpoint holds the weights of another step");
    OnReplica(job, weights);
    saved_steps_[job] = std::max(saved_steps_[job], weights.step);
  }
  int covered = 0;
  for (const Part& part : parts) covered = part.begin == covered ? part.end : -1;
  Require(covered == Part::kUnits, "a committed folder lacks a part of the state");
  if (folder.manifest) newest_checkpoints_[job] = folder.manifest->state().step();
}

void Referee::OnRetired(const std::string& job, const Volume::Folder& folder) {
  Require(!folder.manifest || folder.manifest->state().spikes().has_episode() ||
              folder.manifest->state().step() != newest_checkpoints_[job],
          "the last good checkpoint was deleted");
}

void Referee::OnStopped(const std::string& job, const std::vector<Replica>& released) {
  // A stop is final for the replicas so far, though a worker that missed it may bring one back.
  const int64_t first_wanted = std::exchange(first_wanted_[job], generations_[job] + 1);
  if (given_up_.erase(job) > 0) return;
  std::set<Part> parts;
  for (const auto& [weights, generation] : released) {
    // A worker may come back after the job has taken it for dead, and gone on from a checkpoint.
    if (!weights.corrupt && weights.step > saved_steps_[job] && generation >= first_wanted &&
        !diverged_.contains({job, weights.step}))
      parts.insert(weights.part);
  }
  int covered = 0;
  for (const Part& part : parts) covered = part.begin == covered ? part.end : covered;
  Require(covered < Part::kUnits, "{} stopped with sound weights unsaved, after step {}", job,
          saved_steps_[job]);
}

int64_t Referee::CheckHistory(std::span<const v1::Event* const> history) {
  int64_t index = 0;
  int64_t attempt = 0;
  int64_t step = 0;
  int64_t redone = 0;
  bool gap = false;
  for (const v1::Event* event : history) {
    Require(event->index() == index + 1, "event {} follows event {}", event->index(), index);
    ++index;
    gap |= event->warning().message().find("not on disk") != std::string::npos;
    Require(event->warning().message().find("aside") == std::string::npos,
            "a checkpoint did not load");
    if (event->has_rollback()) {
      if (!event->rollback().has_passed_over()) redone += step - event->rollback().step();
      step = event->rollback().step();
    }
    if (!event->has_attempt()) continue;
    const v1::AttemptEvent& line = event->attempt();
    Require(line.attempt() > attempt, "attempt {} has two verdicts in the history", line.attempt());
    Require(line.step() == step + 1 || (gap && line.step() > step),
            "the history goes from step {} to {} unmarked", step, line.step());
    attempt = line.attempt();
    step = line.step() - (line.verdict() == v1::VERDICT_APPLY ? 0 : 1);
    gap = false;
  }
  return redone;
}

}  // namespace halfstep::sim
