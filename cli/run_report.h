#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cli/scale_plot.h"
#include "common/spec/json.h"

namespace halfstep::cli {

// What `halfstep explain` makes of a job's history, since it was last resumed after a failure.
class RunReport {
 public:
  // `resume_command` starts the job again, once its arguments are added.
  explicit RunReport(std::string resume_command) : resume_command_(std::move(resume_command)) {}

  // In order.
  void Add(const v1::Event& event);

  std::string AsText() const;
  Json AsJson() const;

 private:
  // The attempts that had one cause.
  struct Thread {
    v1::AttemptEvent first;
    v1::AttemptEvent last;
    std::map<v1::Verdict, int64_t> verdicts;
    std::string advice;  // The latest.
  };

  void AddAttempt(const v1::AttemptEvent& attempt);
  std::vector<const Thread*> ThreadsInOrder() const;
  std::vector<std::string> Advice() const;
  std::string Outcome() const;
  // Empty unless the job has stopped short of its end.
  std::string ResumeCommand() const;
  bool Diverged() const { return first_loss_ && last_loss_ > 2 * *first_loss_; }
  void TellTheRest(std::vector<std::string>& lines) const;
  static void Tell(const Thread& thread, std::vector<std::string>& lines);

  std::string resume_command_;
  v1::StateEvent state_;
  bool only_exports_ = false;  // It has stopped, and is at work only for `halfstep export`.
  int64_t step_ = 0;
  int64_t attempts_ = 0;
  int64_t unapplied_ = 0;
  int64_t rescued_ = 0;  // Steps that were applied in FP32 after a fault.
  bool after_retry_ = false;
  bool gave_up_ = false;  // At the last attempt.
  ScalePlot plot_;
  bool scaled_ = false;  // Whether any attempt had a scale other than 1.
  std::map<v1::Cause, Thread> threads_;
  int64_t lost_batches_ = 0;
  int64_t batch_size_ = 0;
  std::vector<v1::AttemptEvent> first_losses_;
  int64_t rollbacks_ = 0;
  v1::Event last_rollback_;
  int64_t divergences_ = 0;
  v1::Event last_divergence_;
  std::optional<v1::StatisticsEvent> statistics_;  // The latest.
  double underflow_ = 0;                           // Likewise.
  std::optional<double> first_loss_;
  double last_loss_ = 0;
  int64_t warnings_ = 0;
  std::string last_warning_;
  int64_t unknown_events_ = 0;
  int64_t earlier_failures_ = 0;
};

}  // namespace halfstep::cli
