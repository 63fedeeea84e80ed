#include "common/report/run_report.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/report/event_text.h"
#include "common/spec/fault_text.h"
#include "common/spec/goodput.h"
#include "common/spec/words.h"
#include "common/text.h"

namespace halfstep {
namespace {

constexpr size_t kMaxLossesShown = 3;
constexpr int kMaxSamplesShown = 4;
constexpr double kWorryingUnderflow = 0.01;

std::string Place(const v1::AttemptEvent& attempt) {
  return fmt::format("step {} (attempt {}, {}{})", attempt.step(), attempt.attempt(),
                     PrecisionText(attempt), attempt.drill() ? ", a drill" : "");
}

// Says whether the figures of StatisticsText call for action.
std::string JudgeStatistics(const v1::StatisticsEvent& statistics) {
  constexpr double kLittleHeadroomBits = 2;
  const auto any = [&](auto test) { return std::ranges::any_of(statistics.segments(), test); };
  if (any([](const auto& one) { return one.activation_headroom() < kLittleHeadroomBits; }))
    return "Activations are within a factor of 4 of overflowing. If that keeps shrinking, lower "
           "optimizer.lr, or set precision.recipe to bf16.";
  if (any([](const auto& one) { return one.underflow() > kWorryingUnderflow; }))
    return "Over 1% of that layer's gradients round to zero, which can slow its learning. If that "
           "lasts, set precision.recipe to bf16.";
  return "These call for no action: values are far enough from overflow, and few round to zero.";
}

// Says whether the shares of a job's time call for action. Those of a short job mean little.
std::string JudgeGoodput(const v1::Goodput& goodput) {
  constexpr double kShortSeconds = 300;
  constexpr double kLargeShare = 0.1;
  static const std::map<std::string_view, std::string_view> kRemedies = {
      {"validation", "raise validate.every_steps, or validate on less data"},
      {"checkpoints", "raise checkpoint.every_steps, or use a faster disk"},
      {"recovery", "find out why workers are lost, and checkpoint more often if steps are redone"},
      {"retries", "see the faults below"},
      {"stragglers", "give the workers equal devices, and several micro-batches each"},
      {"queueing", "add workers, or raise the job's priority"}};
  double total = 0;
  for (const auto& [part, seconds] : PartsOf(goodput)) total += seconds;
  if (total < kShortSeconds) return "In so short a job, those shares call for no action.";
  std::vector<std::string> remedies;
  for (const auto& [part, seconds] : PartsOf(goodput)) {
    if (seconds > kLargeShare * total && kRemedies.contains(part))
      remedies.push_back(fmt::format("To spend less on {}, {}.", part, kRemedies.at(part)));
  }
  return remedies.empty() ? "Those shares call for no action."
                          : fmt::format("{}", fmt::join(remedies, " "));
}

}  // namespace

void RunReport::Add(const v1::Event& event) {
  if (event.has_attempt()) AddAttempt(event.attempt());
  if (event.has_generation()) step_ = std::max(step_, event.generation().step());
  if (event.command().command() == "export" && HasStopped(state_.state())) only_exports_ = true;
  if (event.has_state() && only_exports_) {
    only_exports_ = !HasStopped(event.state().state());
    if (only_exports_ || event.state().state() == state_.state()) return;
  }
  if (event.has_divergence()) {
    ++divergences_;
    last_divergence_ = event;
  }
  if (event.has_state() && state_.state() == v1::JOB_STATE_FAILED) {
    RunReport resumed(resume_command_);
    resumed.step_ = step_;
    resumed.earlier_failures_ = earlier_failures_ + 1;
    *this = std::move(resumed);
  }
  if (event.has_state()) state_ = event.state();
  if (event.state().has_goodput()) goodput_ = event.state().goodput();
  if (event.checkpoint().has_goodput()) goodput_ = event.checkpoint().goodput();
  quiet_faults_.Add(event);
  if (event.has_warning()) {
    WarningSummary& summary = warnings_[event.warning().kind()];
    ++summary.count;
    summary.last_message = event.warning().message();
  }
  if (event.state().after_restart()) {
    ++restarts_;
    last_restart_step_ = step_;
  }
  if (event.kind_case() == v1::Event::KIND_NOT_SET) ++unknown_events_;
  if (event.validation().stops()) stopped_early_ = true;
  if (event.has_export_()) exported_step_ = event.export_().step();
  if (event.has_statistics()) statistics_ = event.statistics();
  if (!event.has_rollback()) return;
  ++rollbacks_;
  if (batch_size_ > 0) lost_batches_ += event.rollback().passed_over().count() / batch_size_;
  last_rollback_ = event;
  step_ = event.rollback().step();
  after_retry_ = false;
}

void RunReport::AddAttempt(const v1::AttemptEvent& attempt) {
  const bool applied = attempt.verdict() == v1::VERDICT_APPLY;
  ++attempts_;
  stopped_early_ = false;
  gave_up_ = attempt.verdict() == v1::VERDICT_FAIL && attempt.has_advice();
  plot_.Add(attempt.has_recipe() ? 0 : attempt.loss_scale(), applied);
  scaled_ |= attempt.loss_scale() != 1;
  const bool repeated = std::exchange(after_retry_, attempt.verdict() == v1::VERDICT_RETRY);
  if (applied) {
    step_ = attempt.step();
    if (!first_loss_) first_loss_ = attempt.loss();
    last_loss_ = attempt.loss();
    if (attempt.has_underflow()) underflow_ = attempt.underflow();
    if (repeated && attempt.has_recipe()) ++rescued_;
    return;
  }
  ++unapplied_;
  batch_size_ = attempt.batch().count();
  // These have events of their own, which say more.
  if (attempt.cause() == v1::CAUSE_SPIKE || attempt.cause() == v1::CAUSE_WRONG_ARITHMETIC) {
    lost_batches_ += attempt.verdict() == v1::VERDICT_SKIP ? 1 : 0;
    return;
  }
  CauseSummary& summary =
      causes_.try_emplace(attempt.cause(), CauseSummary{.first = attempt}).first->second;
  summary.last = attempt;
  ++summary.verdicts[attempt.verdict()];
  if (attempt.has_advice()) summary.advice = attempt.advice();
  if (attempt.verdict() != v1::VERDICT_SKIP) return;
  ++lost_batches_;
  if (first_losses_.size() < kMaxLossesShown && attempt.has_batch())
    first_losses_.push_back(attempt);
}

std::vector<const RunReport::CauseSummary*> RunReport::CausesInOrder() const {
  std::vector<const CauseSummary*> summaries;
  summaries.reserve(causes_.size());
  for (const auto& [cause, summary] : causes_) summaries.push_back(&summary);
  std::ranges::sort(summaries, {},
                    [](const CauseSummary* summary) { return summary->first.attempt(); });
  return summaries;
}

std::vector<std::string> RunReport::Advice() const {
  std::vector<std::string> advice;
  // Retries in the job's own recipe cost nothing.
  const bool harmless = lost_batches_ == 0 && rescued_ == 0 && rollbacks_ == 0 &&
                        state_.state() != v1::JOB_STATE_FAILED;
  for (const CauseSummary* summary : CausesInOrder()) {
    if (!harmless && !summary->advice.empty() && std::ranges::count(advice, summary->advice) == 0)
      advice.push_back(summary->advice);
  }
  if (const v1::DivergenceEvent& last = last_divergence_.divergence();
      last.has_digest() && last.replicas_size() == 1) {
    advice.push_back(fmt::format(
        "unless it was a drill, keep that device out with `halfstep workers --cordon {}`",
        ShellWord(last.replicas(0).worker())));
  }
  quiet_faults_.Advise(advice);
  if (underflow_ > kWorryingUnderflow && advice.empty())
    advice.emplace_back(
        "many gradients flush to zero, which is harmless once the loss is near its floor; "
        "otherwise "
        "remove any loss_scale settings that hold the scale down, or set precision.recipe to bf16");
  if (Diverged() && advice.empty())
    advice.emplace_back("the loss has more than doubled; lower optimizer.lr");
  return advice;
}

std::string RunReport::Outcome() const {
  const v1::JobState state = state_.state();
  const std::string how = state == v1::JOB_STATE_CANCELLED ? "was stopped"
                          : state == v1::JOB_STATE_PAUSED  ? "is paused"
                          : state == v1::JOB_STATE_QUEUED  ? "is waiting for workers"
                          : HasEnded(state)                ? WordFor(state)
                                                           : "has not ended";
  std::string text = fmt::format("The job {}, at step {}. {}", how, step_, AttemptsText());
  if (stopped_early_) text += " It stopped early, because validate.patience ran out.";
  if (exported_step_ && *exported_step_ != step_)
    text += fmt::format(" The exported model has the weights of step {}.", *exported_step_);
  return text;
}

std::string RunReport::AttemptsText() const {
  if (attempts_ == 0) return "It finished no attempt at a step.";
  if (unapplied_ == 0)
    return fmt::format("It made {}, and applied every one.", Count(attempts_, "attempt"));
  return fmt::format(
      "It did not apply {} of its {}, and lost {}.", unapplied_, Count(attempts_, "attempt"),
      lost_batches_ == 0 ? "no batch" : fmt::format("{} of its batches", lost_batches_));
}

std::string RunReport::ResumeCommand() const {
  if (!HasStopped(state_.state()) || state_.state() == v1::JOB_STATE_SUCCEEDED) return "";
  const v1::Recovery& recovery = state_.recovery();
  std::string command = resume_command_;
  if (recovery.has_from_step()) command += fmt::format(" --from-step {}", recovery.from_step());
  for (const std::string& setting : recovery.set()) command += " --set " + ShellWord(setting);
  return command;
}

void RunReport::DescribeCause(const CauseSummary& summary, std::vector<std::string>& lines) {
  std::vector<std::string> verdicts;
  verdicts.reserve(summary.verdicts.size());
  for (const auto& [verdict, count] : summary.verdicts)
    verdicts.push_back(fmt::format("{} {}", count, WordFor(verdict)));
  lines.push_back(
      fmt::format("{} ({}):", WordFor(summary.first.cause()), fmt::join(verdicts, ", ")));
  const auto tell = [&](const char* when, const v1::AttemptEvent& attempt) {
    lines.push_back(fmt::format("  {} {}: {}", when, Place(attempt), FaultText(attempt)));
    if (attempt.has_batch())
      lines.push_back("    in " + SamplesText(attempt.batch(), kMaxSamplesShown));
  };
  const bool once = summary.first.attempt() == summary.last.attempt();
  tell(once ? "at" : "since", summary.first);
  if (!once) tell("last at", summary.last);
}

void RunReport::DescribeTheRest(std::vector<std::string>& lines) const {
  quiet_faults_.Describe(lines);
  if (divergences_ > 0)
    lines.push_back(fmt::format("Replicas differed {}; the last: {}.", Count(divergences_, "time"),
                                EventText(last_divergence_)));
  if (rollbacks_ > 0)
    lines.push_back(
        fmt::format("{}; the last: {}.", Count(rollbacks_, "rollback"), EventText(last_rollback_)));
  if (statistics_) {
    lines.push_back(
        fmt::format("At step {}: {}.", statistics_->step(), StatisticsText(*statistics_)));
    const auto overflows = causes_.find(v1::CAUSE_FORWARD_OVERFLOW);
    const bool outdated =
        overflows != causes_.end() && overflows->second.last.step() > statistics_->step();
    lines.push_back(outdated ? "  These are from before the last forward overflow."
                             : "  " + JudgeStatistics(*statistics_));
  }
  if (Diverged())
    lines.push_back(
        fmt::format("The loss rose from {:.4g} to {:.4g}.", first_loss_.value_or(0), last_loss_));
  if (restarts_ > 0)
    lines.push_back(fmt::format("The coordinator restarted {}; the last at step {}.",
                                Count(restarts_, "time"), last_restart_step_));
  for (const auto& [kind, summary] : warnings_) {
    const std::string among =
        summary.count > 1 ? fmt::format(" (the last of {} of its kind)", summary.count) : "";
    lines.push_back(fmt::format("Warning{}: {}.", among, summary.last_message));
  }
  if (unknown_events_ > 0)
    lines.push_back(
        fmt::format("Not understood by this release: {}.", Count(unknown_events_, "event")));
  if (earlier_failures_ > 0)
    lines.push_back(fmt::format("This is since it was resumed; the history has {} before that.",
                                Count(earlier_failures_, "failure")));
  if (!state_.has_reason()) return;
  // After a verdict to fail that came with advice, the rest of the reason is told already.
  const std::string& reason = state_.reason();
  lines.push_back("Why it ended: " +
                  (gave_up_ ? reason.substr(0, reason.find(": ")) + "." : reason));
}

std::string RunReport::AsText(bool with_plot) const {
  std::vector<std::string> lines;
  for (const CauseSummary* summary : CausesInOrder()) DescribeCause(*summary, lines);
  if (rescued_ > 0)
    lines.push_back(fmt::format("Saved by running in FP32: {}.", Count(rescued_, "step")));
  for (const v1::AttemptEvent& loss : first_losses_)
    lines.push_back(fmt::format("Passed over at step {}: {}.", loss.step(),
                                SamplesText(loss.batch(), kMaxSamplesShown)));
  if (const int64_t more = lost_batches_ - std::ssize(first_losses_);
      more > 0 && !first_losses_.empty())
    lines.push_back(fmt::format("The history lists {} more.", more));
  DescribeTheRest(lines);
  const std::vector<std::string> advice = Advice();
  for (const std::string& one : advice) lines.push_back(fmt::format("What to change: {}.", one));
  if (advice.empty() && unapplied_ > 0 && lost_batches_ == 0 && !state_.has_reason())
    lines.emplace_back("Nothing needs changing.");
  if (!ResumeCommand().empty()) lines.push_back("To go on: " + ResumeCommand());

  const std::string time = GoodputText(goodput_);
  std::string text =
      Outcome() +
      (time.empty() ? "" : "\nIts time was " + time + ".\n  " + JudgeGoodput(goodput_)) + "\n" +
      (scaled_ && with_plot ? "\n" + plot_.Draw() : "") + (lines.empty() ? "" : "\n");
  for (const std::string& line : lines) text += Printable(line) + "\n";
  return text;
}

Json RunReport::AsJson() const {
  Json json = ToJson(state_);
  json.update({{"step", step_},
               {"attempts", attempts_},
               {"not_applied", unapplied_},
               {"lost_batches", lost_batches_},
               {"fp32_steps", rescued_},
               {"rollbacks", rollbacks_},
               {"divergences", divergences_},
               {"coordinator_restarts", restarts_},
               {"stopped_early", stopped_early_},
               {"causes", Json::array()},
               {"advice", Advice()}});
  for (const CauseSummary* summary : CausesInOrder()) {
    Json verdicts = Json::object();
    for (const auto& [verdict, count] : summary->verdicts) verdicts[WordFor(verdict)] = count;
    json["causes"].push_back({{"cause", WordFor(summary->first.cause())},
                              {"verdicts", verdicts},
                              {"first", ToJson(summary->first)},
                              {"last", ToJson(summary->last)}});
  }
  if (!ResumeCommand().empty()) json["resume_command"] = ResumeCommand();
  if (exported_step_) json["exported_step"] = *exported_step_;
  json["goodput"] = ToJson(goodput_);
  quiet_faults_.AddTo(json);
  if (statistics_) json["statistics"] = ToJson(*statistics_);
  return json;
}

}  // namespace halfstep
