// The commands that change a job's course.

#include "cli/commands.h"
#include "cli/display.h"
#include "cli/remote_volume.h"
#include "common/spec/job_file.h"
#include "common/spec/json.h"
#include "common/spec/words.h"
#include "common/storage/folder.h"
#include "common/storage/model_files.h"

namespace halfstep::cli {
namespace {

struct Order {
  std::function<StatusOr<v1::Job>(const std::string& id)> send;
  std::function<bool(const v1::Job&)> is_pending;
  v1::WarningKind failure = {};  // The warning that says that it was not carried out, if any does.
};

struct Result {
  v1::Job job;
  std::vector<v1::Event> events;  // Those of note since the order.
};

// It asks from inside the stream, because `run` stops its coordinator as soon as the job ends.
StatusOr<Result> Give(Connection& connection, const Arguments& arguments, const Order& order) {
  HS_ASSIGN_OR_RETURN(const v1::Job before, connection.Get(arguments.job));
  std::optional<StatusOr<v1::Job>> accepted;
  Result result;
  std::string told;
  const auto watcher = [&](const v1::WatchJobResponse& update) {
    if (!accepted) {
      accepted = order.send(before.id());
      if (!accepted->ok()) return false;
      result.job = **accepted;
      return !arguments.no_wait && (order.is_pending(result.job) ||
                                    result.job.history_size() > update.job().history_size());
    }
    for (const v1::Event& event : update.events()) {
      if (!event.has_attempt() && !event.has_statistics()) result.events.push_back(event);
    }
    const v1::Job& job = update.job();
    if (job.history_size() < (*accepted)->history_size()) return true;
    result.job = job;
    if (job.state() != v1::JOB_STATE_STARTING && order.is_pending(job) && !job.reason().empty() &&
        std::exchange(told, job.reason()) != job.reason())
      Remark(job.reason());
    return order.is_pending(job) ||
           (!update.events().empty() && update.events().rbegin()->index() < job.history_size());
  };
  HS_RETURN_IF_ERROR(connection.Watch(before.id(), before.history_size(), watcher));
  if (!accepted) return absl::UnavailableError("the coordinator did not answer");
  HS_RETURN_IF_ERROR(accepted->status());
  // The stream of a job that had ended closes at once, though the order may have revived it.
  if (!arguments.no_wait && HasEnded(before.state()) && order.is_pending(result.job))
    HS_RETURN_IF_ERROR(connection.Watch(before.id(), before.history_size(), watcher));

  std::string why;
  for (const v1::Event& event : result.events) {
    const v1::WarningEvent& warning = event.warning();
    if (warning.kind() == v1::WARNING_KIND_CHECKPOINT_FAILED && order.failure != warning.kind())
      why = warning.message() + "; ";
    if (warning.has_kind() && warning.kind() == order.failure)
      return Error(StatusCode::kAborted, "{}{}", why, warning.message());
  }
  if (result.job.state() == v1::JOB_STATE_FAILED && before.state() != v1::JOB_STATE_FAILED)
    return Error(StatusCode::kAborted, "{} failed: {}", before.id(), result.job.reason());
  return result;
}

Status Report(const v1::Job& job, const Arguments& arguments, const std::string& done) {
  const bool pending = job.has_pending() || job.cancelling();
  const std::string text =
      job.id() + (arguments.no_wait && pending ? " will do so at its next barrier" : " " + done);
  Print((arguments.json ? Dump(ToJson(job)) : Printable(text)) + "\n");
  return OkStatus();
}

std::string StateAndStep(const v1::Job& job) {
  return fmt::format("{} after step {}", WordFor(job.state()), job.progress().step());
}

}  // namespace

Status Cancel(Connection& connection, const Arguments& arguments) {
  const auto send = [&](const std::string& /*id*/) {
    // As it was typed, for the coordinator to refuse if it could mean two jobs.
    StatusOr<v1::Job> job = connection.Cancel(arguments.job, arguments.skip_checkpoint);
    if (job.ok() && job->cancelling() && !arguments.skip_checkpoint && !arguments.no_wait)
      Remark("waiting for its checkpoint; `halfstep cancel --now` would not");
    return job;
  };
  HS_ASSIGN_OR_RETURN(const Result result,
                      Give(connection, arguments, {send, &v1::Job::cancelling}));
  const v1::Job& job = result.job;
  const int64_t saved = job.checkpoints().empty() ? 0 : *job.checkpoints().rbegin();
  for (const v1::Event& event : result.events) {
    if (event.warning().kind() == v1::WARNING_KIND_CHECKPOINT_FAILED &&
        saved < job.progress().step())
      return Error(StatusCode::kAborted, "{} {}, but {}; it would resume from step {}", job.id(),
                   StateAndStep(job), event.warning().message(), saved);
  }
  return Report(result.job, arguments, StateAndStep(result.job));
}

Status Pause(Connection& connection, const Arguments& arguments) {
  HS_ASSIGN_OR_RETURN(const Result result,
                      Give(connection, arguments,
                           {[&](const std::string& id) { return connection.Pause(id); },
                            [](const v1::Job& job) { return job.pending().pause(); },
                            v1::WARNING_KIND_COMMAND_FAILED}));
  return Report(result.job, arguments, StateAndStep(result.job));
}

Status Checkpoint(Connection& connection, const Arguments& arguments) {
  HS_ASSIGN_OR_RETURN(const Result result,
                      Give(connection, arguments,
                           {[&](const std::string& id) { return connection.Checkpoint(id); },
                            [](const v1::Job& job) { return job.pending().checkpoint(); },
                            v1::WARNING_KIND_CHECKPOINT_FAILED}));
  const auto& steps = result.job.checkpoints();
  if (steps.empty() && !arguments.no_wait)
    return Error(StatusCode::kAborted, "{} has no steps to save", result.job.id());
  return Report(result.job, arguments,
                fmt::format("has a checkpoint at step {}", steps.empty() ? 0 : *steps.rbegin()));
}

Status Export(Connection& connection, const Arguments& arguments) {
  Result result;
  HS_ASSIGN_OR_RETURN(result.job, connection.Get(arguments.job));
  const v1::Job& job = result.job;
  std::optional<int64_t> step;
  // To write it again would take a worker.
  const Path weights = JobFolder{job.folder()}.model() / kWeightsFile;
  if (job.state() == v1::JOB_STATE_SUCCEEDED &&
      RemoteVolume(connection).Stat(weights).value_or(v1::FileInfo())) {
    step = job.has_exported_step() ? job.exported_step() : job.progress().step();
  } else {
    HS_ASSIGN_OR_RETURN(result, Give(connection, arguments,
                                     {[&](const std::string& id) { return connection.Export(id); },
                                      [](const v1::Job& now) { return now.pending().export_(); },
                                      v1::WARNING_KIND_EXPORT_FAILED}));
  }
  for (const v1::Event& event : result.events) {
    if (event.has_export_()) step = event.export_().step();
  }
  if (!step && !arguments.no_wait)
    return Error(StatusCode::kAborted, "{} {} before it could export{}", job.id(),
                 StateAndStep(job), job.reason().empty() ? "" : ": " + job.reason());
  const bool downloads = !arguments.folder.empty();
  if (downloads) HS_RETURN_IF_ERROR(DownloadModel(connection, job, arguments.folder));
  return Report(job, arguments,
                fmt::format("has the model of step {} in {}", step.value_or(0),
                            downloads ? arguments.folder : job.folder() + "/model on the volume"));
}

Status Set(Connection& connection, const Arguments& arguments) {
  HS_ASSIGN_OR_RETURN(const v1::Amendment amendment, ReadAmendment(arguments.overrides));
  bool changed = false;
  const auto send = [&](const std::string& id) -> StatusOr<v1::Job> {
    HS_ASSIGN_OR_RETURN(const v1::UpdateJobResponse response, connection.Update(id, amendment));
    changed = !response.changes().empty();
    for (const std::string& change : response.changes()) {
      if (!arguments.json) Print(Printable(change) + "\n");
    }
    return response.job();
  };
  HS_ASSIGN_OR_RETURN(const Result result, Give(connection, arguments,
                                                {send,
                                                 [](const v1::Job& job) {
                                                   return job.pending().has_spec() ||
                                                          job.state() == v1::JOB_STATE_STARTING;
                                                 },
                                                 v1::WARNING_KIND_COMMAND_FAILED}));
  std::string done =
      changed ? "ended before its settings could change" : "has those settings already";
  for (const v1::Event& event : result.events) {
    if (event.command().command() == "set")
      done = fmt::format("has the new settings from step {} on", event.command().step() + 1);
  }
  return Report(result.job, arguments,
                arguments.no_wait && changed ? "has the new settings" : done);
}

Status Resume(Connection& connection, const Arguments& arguments) {
  v1::ResumeJobRequest request;
  HS_ASSIGN_OR_RETURN(*request.mutable_amendment(), ReadAmendment(arguments.overrides));
  if (arguments.from_step) request.set_from_step(*arguments.from_step);
  HS_ASSIGN_OR_RETURN(const v1::Job before, connection.Get(arguments.job));
  request.set_job(before.id());
  HS_ASSIGN_OR_RETURN(const v1::ResumeJobResponse response, connection.Resume(request));
  for (const std::string& change : response.changes()) Remark("changed " + change);
  return Announce(connection, response.job(), before.history_size(), arguments);
}

}  // namespace halfstep::cli
