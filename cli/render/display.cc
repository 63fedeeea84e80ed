#include "cli/render/display.h"

#include <absl/strings/str_replace.h>
#include <absl/time/time.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <map>
#include <vector>

#include "common/spec/fault_text.h"
#include "common/spec/goodput.h"
#include "common/spec/json.h"
#include "common/spec/words.h"
#include "common/text.h"

namespace halfstep::cli {
namespace {

int64_t Width(const std::string& text) {
  return std::ranges::count_if(text, [](char byte) { return !IsContinuationByte(byte); });
}

std::string LocalTime(const google::protobuf::Timestamp& time) {
  return absl::FormatTime("%Y-%m-%d %H:%M:%S", absl::FromUnixSeconds(time.seconds()),
                          absl::LocalTimeZone());
}

std::string StateText(const v1::Job& job) {
  if (job.cancelling()) return "cancelling";
  return job.pending().pause() ? "pausing" : WordFor(job.state());
}

std::string StepText(const v1::Job& job) {
  const int64_t total = TotalSteps(job);
  return fmt::format("{}/{}", job.progress().step(), total > 0 ? std::to_string(total) : "?");
}

std::string SampleText(const v1::SampleEvent& sample) {
  std::string text = fmt::format("step {}: sample", sample.step());
  for (const v1::Answer& answer : sample.answers()) {
    // The margin keeps a model's text from passing for the program's own lines.
    const auto quoted = [](const std::string& part, const std::string& margin) {
      return margin + absl::StrReplaceAll(PrintableLines(part), {{"\n", margin}});
    };
    text += quoted(answer.prompt(), "\n  > ") + quoted(answer.text(), "\n  | ");
  }
  return text;
}

std::string AttemptText(const v1::AttemptEvent& attempt) {
  const std::string setting = PrecisionText(attempt);
  if (attempt.verdict() == v1::VERDICT_APPLY) {
    return fmt::format("step {}: loss {:.4f}, gradient norm {:.3g}, rate {:.3g}, {}",
                       attempt.step(), attempt.loss(), attempt.grad_norm(), attempt.lr(), setting);
  }
  return fmt::format("step {}: {}, for {} ({}): {}", attempt.step(), WordFor(attempt.verdict()),
                     WordFor(attempt.cause()), setting, FaultText(attempt));
}

std::string RollbackText(const v1::RollbackEvent& rollback) {
  return fmt::format("rolled back from step {} to step {}{}{}", rollback.from_step(),
                     rollback.step(), rollback.has_reason() ? ", because " + rollback.reason() : "",
                     rollback.has_passed_over()
                         ? "; it passes over " + SamplesText(rollback.passed_over(), 0)
                         : "");
}

std::string CommandText(const v1::CommandEvent& command) {
  return fmt::format("step {}: {}{}{}{}", command.step(), command.command(),
                     command.has_worker() ? " " + command.worker() : "",
                     command.changes().empty() ? "" : " with ", fmt::join(command.changes(), ", "));
}

std::string GenerationText(const v1::GenerationEvent& generation) {
  return fmt::format(
      "training {} on {}{}",
      generation.step() == 0 ? "from the start" : fmt::format("after step {}", generation.step()),
      Count(generation.workers(), "worker"),
      generation.has_shards()
          ? ", with " + ShardsText(generation.shards(), generation.shard_copies())
          : "");
}

std::string RawEventText(const v1::Event& event) {
  switch (event.kind_case()) {
    case v1::Event::kAttempt:
      return AttemptText(event.attempt());
    case v1::Event::kValidation:
      return fmt::format("step {}: validation {}", event.validation().step(),
                         ValidationText(event.validation()));
    case v1::Event::kCheckpoint:
      return fmt::format("step {}: checkpoint saved", event.checkpoint().step());
    case v1::Event::kExport:
      return fmt::format("step {}: model exported", event.export_().step());
    case v1::Event::kState:
      return WordFor(event.state().state()) +
             (event.state().has_reason() ? ": " + event.state().reason() : "");
    case v1::Event::kGeneration:
      return GenerationText(event.generation());
    case v1::Event::kRollback:
      return RollbackText(event.rollback());
    case v1::Event::kStatistics:
      return fmt::format("step {}: {}", event.statistics().step(),
                         StatisticsText(event.statistics()));
    case v1::Event::kCommand:
      return CommandText(event.command());
    case v1::Event::kDivergence:
      return fmt::format("step {}: {}{}", event.divergence().step(),
                         DivergenceText(event.divergence()),
                         event.divergence().repaired() ? "; repaired from a peer" : "");
    case v1::Event::kSpike:
      return fmt::format("step {}: spike: {}; in {}", event.spike().step(),
                         SpikeText(event.spike()), SamplesText(event.spike().batch(), 3));
    case v1::Event::kSpikeOutcome:
      return fmt::format("step {}: {}", event.spike_outcome().step(),
                         SpikeOutcomeText(event.spike_outcome()));
    case v1::Event::kMiscalculation:
      return fmt::format("step {}: {}", event.miscalculation().step(),
                         MiscalculationText(event.miscalculation()));
    case v1::Event::kStraggler:
      return fmt::format("step {}: {}", event.straggler().step(), StragglerText(event.straggler()));
    case v1::Event::kFrozenWorker:
      return fmt::format("step {}: {}", event.frozen_worker().step(),
                         FrozenWorkerText(event.frozen_worker()));
    case v1::Event::kLostShard:
      return fmt::format("step {}: {}", event.lost_shard().step(),
                         LostShardText(event.lost_shard()));
    case v1::Event::kWarning:
      return "warning: " + event.warning().message();
    default:
      return "an event that this release does not know";
  }
}

// In the form of a job file. JSON's scalars and lists are YAML's too.
std::string Yaml(const Json& object, const std::string& indent) {
  std::string text;
  for (const auto& [key, value] : object.items()) {
    const bool nested = value.is_object() && !value.empty();
    text += indent + Printable(key) +
            (nested ? ":\n" + Yaml(value, indent + "  ") : ": " + Printable(Dump(value)) + "\n");
  }
  return text;
}

}  // namespace

void Print(std::string_view text) {
  std::fwrite(text.data(), 1, text.size(), stdout);
  std::fflush(stdout);
}

void PrintJson(const Json& json) { Print(Dump(json) + "\n"); }

void Remark(std::string_view line) { std::fputs((Printable(line) + "\n").c_str(), stderr); }

std::string Table(std::vector<Row> rows) {
  std::vector<int64_t> widths(rows.front().size());
  for (Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], Width(row[i] = Printable(row[i])));
  }
  std::string text;
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      text +=
          row[i] + (i + 1 == row.size() ? "\n" : std::string(widths[i] - Width(row[i]) + 2, ' '));
    }
  }
  return text;
}

std::string Thousands(double number) {
  std::string text = fmt::format("{:.0f}", number);
  for (auto at = std::ssize(text) - 3; at > 0; at -= 3) text.insert(at, ",");
  return text;
}

int64_t TotalSteps(const v1::Job& job) {
  return job.spec().has_steps() ? job.spec().steps() : job.progress().total_steps();
}

std::string JobTable(const v1::ListJobsResponse& jobs) {
  std::vector<Row> rows = {{"ID", "NAME", "STATE", "STEP", "LOSS", "WORKERS", "SUBMITTED"}};
  for (const v1::Job& job : jobs.jobs()) {
    const v1::Progress& progress = job.progress();
    rows.push_back({job.id(), job.spec().name(), StateText(job), StepText(job),
                    progress.has_loss() ? fmt::format("{:.4f}", progress.loss()) : "-",
                    std::to_string(job.workers_size()), LocalTime(job.submit_time())});
  }
  return Table(std::move(rows));
}

std::string WorkerTable(const v1::ListWorkersResponse& workers) {
  std::vector<Row> rows = {{"NAME", "DEVICE", "VERSION", "JOB", "STATE", "NODE", "ENGINE"}};
  for (const v1::Worker& worker : workers.workers()) {
    rows.push_back({worker.name(), fmt::format("{} ({})", worker.device_kind(), worker.device()),
                    worker.version(), worker.job_id().empty() ? "-" : worker.job_id(),
                    worker.draining()   ? "draining"
                    : worker.cordoned() ? "cordoned"
                                        : "ready",
                    worker.node(), worker.has_script_folder() ? "script" : worker.engine()});
  }
  for (const std::string& name : workers.absent_cordoned())
    rows.push_back({name, "-", "-", "-", "cordoned, not connected", "-", "-"});
  return Table(std::move(rows));
}

std::string JobStatus(const v1::Job& job) {
  const v1::Progress& progress = job.progress();
  std::vector<Row> rows = {
      {"job:", fmt::format("{} ({})", job.id(), job.spec().name())},
      {"state:", StateText(job) + (job.reason().empty() ? "" : ": " + job.reason())},
      {"progress:", ProgressText(job)}};
  if (!job.activity().empty()) rows.push_back({"activity:", job.activity()});
  if (!job.engine_reason().empty())
    rows.push_back({"engine:", fmt::format("{}, because {}",
                                           job.engine().empty() ? "not chosen" : job.engine(),
                                           job.engine_reason())});
  if (progress.has_task()) rows.push_back({"task:", progress.task()});
  if (const std::string time = GoodputText(progress.goodput()); !time.empty())
    rows.push_back({"time:", time});
  if (progress.has_validation()) {
    rows.push_back(
        {"validation:", fmt::format("{} at step {}", ValidationText(progress.validation()),
                                    progress.validation().step())});
  }
  if (progress.has_parameters())
    rows.push_back({"parameters:", Thousands(static_cast<double>(progress.parameters()))});
  if (progress.has_trained_parameters())
    rows.push_back({"trained:", Thousands(static_cast<double>(progress.trained_parameters()))});
  if (!job.workers().empty())
    rows.push_back({"workers:", fmt::format("{}", fmt::join(job.workers(), ", "))});
  if (!job.checkpoints().empty())
    rows.push_back(
        {"checkpoints:",
         fmt::format(
             "{}{}", fmt::join(job.checkpoints(), ", "),
             job.has_best_checkpoint() ? fmt::format(" (best: {})", job.best_checkpoint()) : "")});
  if (job.has_exported_step())
    rows.push_back({"model:", fmt::format("the weights of step {}", job.exported_step())});
  rows.push_back({"folder:", job.folder()});
  rows.push_back({"submitted:", LocalTime(job.submit_time())});
  return Table(std::move(rows)) + "resolved job:\n" + Yaml(ToJson(job.spec()), "  ");
}

std::string ValidationText(const v1::ValidationEvent& validation) {
  std::string text = fmt::format("loss {:.4f}", validation.loss());
  // A script or a task with a loss of its own has only the metrics that it names.
  if (!std::isnan(validation.perplexity()))
    text += fmt::format(", perplexity {:.4g}, accuracy {:.1f}%", validation.perplexity(),
                        100 * validation.accuracy());
  for (const auto& [name, value] :
       std::map<std::string, double>(validation.metrics().begin(), validation.metrics().end()))
    text += fmt::format(", {} {:.4g}", name, value);
  if (validation.has_bleu())
    text += fmt::format(", BLEU {:.2f} ({:.2f} on subwords)", validation.bleu(),
                        validation.subword_bleu());
  if (validation.has_averaged())
    text += fmt::format(", for the mean of {} checkpoints", validation.averaged());
  return validation.stops() ? text + "; validate.patience has run out" : text;
}

std::string GoodputText(const v1::Goodput& goodput) {
  double total = 0;
  for (const auto& [part, seconds] : PartsOf(goodput)) total += seconds;
  if (!(total > 0)) return "";
  std::vector<std::string> shares;
  for (const auto& [part, seconds] : PartsOf(goodput)) {
    if (part == "training" || seconds >= total / 2000)
      shares.push_back(fmt::format("{:.1f}% {}", 100 * seconds / total, part));
  }
  return fmt::format("{}: {}", FormatSeconds(total), fmt::join(shares, ", "));
}

std::string DataSummaryText(const v1::ProbeResult& result) {
  const v1::DataSummary& data = result.data();
  std::string text =
      fmt::format("{}: {} of up to {} tokens; {} cut, {} left out\n", Printable(data.task()),
                  Count(data.samples(), "sample"), result.spec().data().sequence_length(),
                  data.cut(), data.left_out());
  for (const std::string& note : data.notes()) text += "warning: " + Printable(note) + "\n";
  return text;
}

std::string PrecisionText(const v1::AttemptEvent& attempt) {
  return attempt.has_recipe() ? "in " + attempt.recipe()
                              : "scale " + ScaleText(attempt.loss_scale());
}

std::string StatisticsText(const v1::StatisticsEvent& statistics) {
  using Segment = v1::SegmentStatistics;
  if (statistics.segments().empty()) return "no segments";
  // The history has no number for the headroom of a tensor of zeros.
  const auto least = [&](double (Segment::*headroom)() const) {
    const Segment& segment =
        *std::ranges::min_element(statistics.segments(), {}, [&](const Segment& one) {
          return std::isnan((one.*headroom)()) ? HUGE_VAL : (one.*headroom)();
        });
    return fmt::format("{:.1f} bits ({})", (segment.*headroom)(), segment.name());
  };
  const Segment& flushed =
      *std::ranges::max_element(statistics.segments(), {}, &Segment::underflow);
  return fmt::format(
      "headroom {} for activations and {} for gradients; {}", least(&Segment::activation_headroom),
      least(&Segment::gradient_headroom),
      flushed.underflow() > 0
          ? fmt::format("at most {:.3g}% flushed ({})", 100 * flushed.underflow(), flushed.name())
          : "none flushed");
}

std::string EventText(const v1::Event& event) {
  return event.has_sample() ? SampleText(event.sample()) : Printable(RawEventText(event));
}

std::string ProgressText(const v1::Job& job) {
  const v1::Progress& progress = job.progress();
  std::string text = "step " + StepText(job);
  if (progress.has_loss()) text += fmt::format("  loss {:.3f}", progress.loss());
  if (progress.has_loss_scale()) text += "  scale " + ScaleText(progress.loss_scale());
  if (progress.has_tokens_per_second())
    text += fmt::format("  {} {}/s", Thousands(progress.tokens_per_second()),
                        job.spec().has_script() ? "targets" : "tokens");
  if (progress.has_targets_per_second() &&
      progress.targets_per_second() != progress.tokens_per_second())
    text += fmt::format(" ({} predicted)", Thousands(progress.targets_per_second()));
  if (progress.has_seconds_left())
    text += fmt::format("  {} left", FormatSeconds(progress.seconds_left()));
  return text;
}

std::string HistoryText(const v1::Event& event) {
  return LocalTime(event.time()) + "  " + EventText(event);
}

std::string ProbeHeading(const v1::ProbeResult& result) {
  return Printable(fmt::format("{} on {}, {}", result.spec().name(), result.device(),
                               result.spec().data().train().empty() && !result.spec().has_script()
                                   ? "with random tokens"
                                   : "with its own data"));
}

}  // namespace halfstep::cli
