#pragma once

#include <map>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <tuple>

#include "tests/sim/volume.h"

namespace halfstep::sim {

// What must never happen. Whatever could break a rule tells the referee at once, who throws.
class Referee {
 public:
  // By job and step. A rollback for a spike gives some steps a second set of weights.
  using Course = std::map<std::pair<std::string, int64_t>, std::vector<Weights>>;

  template <typename... Arguments>
  static void Require(bool holds, fmt::format_string<Arguments...> rule, Arguments&&... arguments) {
    if (!holds) throw std::runtime_error(fmt::format(rule, std::forward<Arguments>(arguments)...));
  }

  // The weights of a calm run, which are the standard for a stormy one.
  const Course& course() const { return course_; }
  void Expect(Course course) {
    course_ = std::move(course);
    is_calm_ = false;
  }

  void OnSent(const worker::v1::Directive& directive);
  void OnReplica(const std::string& job, Weights weights);
  void OnUpdate(const v1::JobSpec& spec, const Weights& before, const Gradient& gradient,
                const worker::v1::Decision& decision);
  void OnCommitted(const std::string& job, const Volume::Folder& folder);
  void OnRetired(const std::string& job, const Volume::Folder& folder);
  // Someone has said that the job need not wait for a checkpoint.
  void OnGivenUp(const std::string& job) { given_up_.insert(job); }
  // The job has found that it has diverged, at `step`. Its replicas are to be given up, also if
  // a restarted coordinator first brings them together again.
  void OnDiverged(const std::string& job, int64_t step) {
    first_wanted_[job] = generations_[job] + 1;
    diverged_.insert({{job, step - 1}, {job, step}});
  }
  // The job has stopped, and let go of workers that had these replicas.
  struct Replica {
    Weights weights;
    int64_t generation = 0;  // The last that its worker was in.
  };
  void OnStopped(const std::string& job, const std::vector<Replica>& released);
  // Returns how many steps it redid, other than for a spike.
  static int64_t CheckHistory(std::span<const v1::Event* const> history);

 private:
  Course course_;
  bool is_calm_ = true;
  std::map<std::tuple<std::string, int64_t, int64_t>, std::string> decisions_;  // By task.
  std::set<std::tuple<std::string, int64_t, int>> seats_;  // Job, generation and rank.
  std::map<std::string, int64_t> newest_checkpoints_;
  std::map<std::string, int64_t> saved_steps_;  // The latest in a checkpoint or a model.
  std::map<std::string, int64_t> generations_;  // The last that was announced.
  // The first generation whose replicas count: the last that had none to go on from, or the one
  // after a stop or a divergence.
  std::map<std::string, int64_t> first_wanted_;
  std::set<std::string> given_up_;
  std::set<std::pair<std::string, int64_t>> diverged_;  // Jobs and steps.
};

}  // namespace halfstep::sim
