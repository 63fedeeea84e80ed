#include "common/report/event_text.h"

#include <absl/strings/str_replace.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "common/spec/fault_text.h"
#include "common/spec/goodput.h"
#include "common/spec/words.h"
#include "common/text.h"

namespace halfstep {
namespace {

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
  return fmt::format("step {}: {}{}{}{}{}", command.step(), command.command(),
                     command.has_worker() ? " " + command.worker() : "",
                     command.changes().empty() ? "" : " with ", fmt::join(command.changes(), ", "),
                     command.has_by() ? ", by " + command.by() : "");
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
             (event.state().has_reason() ? ": " + event.state().reason() : "") +
             (event.state().after_restart() ? ", because the coordinator restarted" : "") +
             (event.state().has_by() ? ", submitted by " + event.state().by() : "");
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
    case v1::Event::kPreemption:
      return fmt::format("step {}: giving {} to {}, which has a higher priority",
                         event.preemption().step(), Count(event.preemption().workers(), "worker"),
                         event.preemption().job());
    case v1::Event::kWarning:
      return "warning: " + event.warning().message();
    default:
      return "an event that this release does not know";
  }
}

}  // namespace

std::string StateText(const v1::Job& job) {
  if (job.cancelling()) return "cancelling";
  return job.pending().pause() ? "pausing" : WordFor(job.state());
}

int64_t TotalSteps(const v1::Job& job) {
  return job.spec().has_steps() ? job.spec().steps() : job.progress().total_steps();
}

std::string ValidationText(const v1::ValidationEvent& validation) {
  std::string text = fmt::format("loss {:.4f}", validation.loss());
  // A script or a task with a loss of its own has only the metrics that it names.
  if (!std::isnan(validation.perplexity()))
    text += fmt::format(", perplexity {:.4g}, accuracy {:.4g}", validation.perplexity(),
                        validation.accuracy());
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

std::string ArchiveText(const v1::ArchiveState& archive) {
  const std::string has = archive.checkpoints().empty()
                              ? "no checkpoint yet"
                              : fmt::format("up to step {}", *archive.checkpoints().rbegin());
  return has + (archive.has_model() ? ", and the model" : "") +
         (archive.has_error() ? "; failing: " + archive.error()
          : archive.pending() ? "; copying"
                              : "");
}

std::string YamlText(const Json& object, const std::string& indent) {
  std::string text;
  for (const auto& [key, value] : object.items()) {
    text += indent + Printable(key) + ":";
    if (value.is_object() && !value.empty()) {
      text += "\n" + YamlText(value, indent + "  ");
    } else if (value.is_array() && !value.empty() &&
               std::ranges::all_of(
                   value, [](const Json& item) { return item.is_object() && !item.empty(); })) {
      text += "\n";
      for (const Json& item : value)
        text += YamlText(item, indent + "    ").replace(indent.size() + 2, 1, "-");
    } else {
      text += " " + Printable(Dump(value)) + "\n";
    }
  }
  return text;
}

}  // namespace halfstep
