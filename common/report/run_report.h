#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/report/quiet_faults.h"
#include "common/report/scale_plot.h"
#include "common/spec/json.h"

namespace halfstep {

// Summarises a job's history for `halfstep explain`, from when the job was last resumed after a
// failure.
class RunReport {
 public:
  // The `resume_command` of a job that `halfstep run` started.
  static constexpr const char* kRunAgain = "halfstep run <the same job and flags>";

  // `resume_command` starts the job again, once its arguments are added.
  explicit RunReport(std::string resume_command) : resume_command_(std::move(resume_command)) {}

  // Adds `event` to the report. Events must come in the history's order.
  void Add(const v1::Event& event);

  // Takes the job's time, where that is known more recently than from the history.
  void SetGoodput(const v1::Goodput& goodput) { goodput_ = goodput; }

  // Returns the report for people. The plot is of the loss scale.
  std::string AsText(bool with_plot = true) const;
  // Returns the report for --json.
  Json AsJson() const;

 private:
  // The warnings of one kind.
  struct WarningSummary {
    int64_t count = 0;
    std::string last_message;
  };
  // The attempts that had one cause.
  struct CauseSummary {
    v1::AttemptEvent first;
    v1::AttemptEvent last;
    std::map<v1::Verdict, int64_t> verdicts;
    std::string advice;  // The latest.
  };

  void AddAttempt(const v1::AttemptEvent& attempt);
  std::vector<const CauseSummary*> CausesInOrder() const;
  std::vector<std::string> Advice() const;
  std::string Outcome() const;
  std::string AttemptsText() const;
  // Empty unless the job has stopped short of its end.
  std::string ResumeCommand() const;
  bool Diverged() const { return first_loss_ && last_loss_ > 2 * *first_loss_; }
  void DescribeTheRest(std::vector<std::string>& lines) const;
  static void DescribeCause(const CauseSummary& summary, std::vector<std::string>& lines);

  std::string resume_command_;
  v1::StateEvent state_;
  bool only_exports_ = false;  // The job has stopped, and runs only for `halfstep export`.
  int64_t step_ = 0;
  bool stopped_early_ = false;  // At the last validation, with no attempt since.
  std::optional<int64_t> exported_step_;
  int64_t attempts_ = 0;
  int64_t unapplied_ = 0;
  int64_t rescued_ = 0;  // Steps that were applied in FP32 after a fault.
  bool after_retry_ = false;
  bool gave_up_ = false;  // At the last attempt.
  QuietFaults quiet_faults_;
  v1::Goodput goodput_;
  ScalePlot plot_;
  bool scaled_ = false;  // Whether any attempt had a scale other than 1.
  std::map<v1::Cause, CauseSummary> causes_;
  int64_t lost_batches_ = 0;
  int64_t batch_size_ = 0;
  std::vector<v1::AttemptEvent> first_losses_;
  int64_t rollbacks_ = 0;
  v1::Event last_rollback_;
  int64_t divergences_ = 0;
  v1::Event last_divergence_;
  std::optional<v1::StatisticsEvent> statistics_;  // The latest.
  double underflow_ = 0;                           // The latest.
  std::optional<double> first_loss_;
  double last_loss_ = 0;
  std::map<v1::WarningKind, WarningSummary> warnings_;
  int64_t restarts_ = 0;  // Of the coordinator.
  int64_t last_restart_step_ = 0;
  int64_t unknown_events_ = 0;
  int64_t earlier_failures_ = 0;
};

}  // namespace halfstep
