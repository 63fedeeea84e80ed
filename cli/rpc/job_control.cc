#include "cli/rpc/job_control.h"

#include <optional>
#include <utility>

#include "cli/render/display.h"
#include "common/spec/words.h"
#include "common/text.h"

namespace halfstep::cli {

// The request is sent from inside the stream, because `run` stops its coordinator as soon as the
// job ends.
StatusOr<ControlResult> SendAndAwait(Connection& connection, const ControlOptions& options,
                                     const ControlRequest& request) {
  HS_ASSIGN_OR_RETURN(const v1::Job before, connection.Get(options.job));
  std::optional<StatusOr<v1::Job>> accepted;
  ControlResult result;
  std::string told;
  const auto watcher = [&](const v1::WatchJobResponse& update) {
    if (!accepted) {
      accepted = request.send(before.id());
      if (!accepted->ok()) return false;
      result.job = **accepted;
      return !options.no_wait && (request.is_pending(result.job) ||
                                  result.job.history_size() > update.job().history_size());
    }
    for (const v1::Event& event : update.events()) {
      if (!event.has_attempt() && !event.has_statistics()) result.events.push_back(event);
    }
    const v1::Job& job = update.job();
    if (job.history_size() < (*accepted)->history_size()) return true;
    result.job = job;
    if (job.state() != v1::JOB_STATE_STARTING && request.is_pending(job) && !job.reason().empty() &&
        std::exchange(told, job.reason()) != job.reason())
      Remark(job.reason());
    return request.is_pending(job) ||
           (!update.events().empty() && update.events().rbegin()->index() < job.history_size());
  };
  HS_RETURN_IF_ERROR(connection.Watch(before.id(), before.history_size(), watcher));
  if (!accepted) return absl::UnavailableError("the coordinator did not answer");
  HS_RETURN_IF_ERROR(accepted->status());
  // The stream of a job that had ended closes at once, though the request may have revived it.
  if (!options.no_wait && HasEnded(before.state()) && request.is_pending(result.job))
    HS_RETURN_IF_ERROR(connection.Watch(before.id(), before.history_size(), watcher));

  std::string why;
  for (const v1::Event& event : result.events) {
    const v1::WarningEvent& warning = event.warning();
    if (warning.kind() == v1::WARNING_KIND_CHECKPOINT_FAILED && request.failure != warning.kind())
      why = warning.message() + "; ";
    if (warning.has_kind() && warning.kind() == request.failure)
      return Error(StatusCode::kAborted, "{}{}", why, warning.message());
  }
  if (result.job.state() == v1::JOB_STATE_FAILED && before.state() != v1::JOB_STATE_FAILED)
    return Error(StatusCode::kAborted, "{} failed: {}", before.id(), result.job.reason());
  return result;
}

void PrintControlResult(const v1::Job& job, const ControlOptions& options, bool json,
                        const std::string& done) {
  const bool pending = job.has_pending() || job.cancelling();
  const std::string text =
      job.id() + (options.no_wait && pending ? " will do so at its next barrier" : " " + done);
  Print((json ? Dump(ToJson(job)) : Printable(text)) + "\n");
}

std::string StateAndStep(const v1::Job& job) {
  return fmt::format("{} after step {}", WordFor(job.state()), job.progress().step());
}

}  // namespace halfstep::cli
