#include "cli/render/display.h"

#include <absl/time/time.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <map>
#include <vector>

#include "common/spec/fault_text.h"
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

std::string StepText(const v1::Job& job) {
  const int64_t total = TotalSteps(job);
  return fmt::format("{}/{}", job.progress().step(), total > 0 ? std::to_string(total) : "?");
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

std::string JobTable(const v1::ListJobsResponse& jobs) {
  std::vector<Row> rows = {{"ID", "NAME", "STATE", "STEP", "LOSS", "WORKERS", "SUBMITTED",
                            "VALIDATION", "PRIORITY", "OWNER"}};
  for (const v1::Job& job : jobs.jobs()) {
    const v1::Progress& progress = job.progress();
    rows.push_back(
        {job.id(), job.spec().name(), StateText(job), StepText(job),
         progress.has_loss() ? fmt::format("{:.4f}", progress.loss()) : "-",
         std::to_string(job.workers_size()), LocalTime(job.submit_time()),
         progress.has_validation() ? fmt::format("{:.4f}", progress.validation().loss()) : "-",
         std::to_string(job.spec().priority()), job.owner().empty() ? "-" : job.owner()});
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
                    worker.node(), worker.engine().empty() ? "script" : worker.engine()});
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
  if (!job.owner().empty()) rows.push_back({"owner:", job.owner()});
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
  if (job.has_archive()) rows.push_back({"archive:", ArchiveText(job.archive())});
  rows.push_back({"folder:", job.folder()});
  rows.push_back({"submitted:", LocalTime(job.submit_time())});
  return Table(std::move(rows)) + "resolved job:\n" + YamlText(ToJson(job.spec()), "  ");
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
