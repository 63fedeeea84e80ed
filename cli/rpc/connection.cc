#include "cli/rpc/connection.h"

#include <grpcpp/client_context.h>

#include <thread>

#include "cli/render/display.h"
#include "cli/rpc/rpc_channel.h"
#include "halfstep/v1/job_service.grpc.pb.h"

namespace halfstep::cli {
namespace {

using Service = v1::JobService::Stub;

// Enough for a pod to move to another node.
constexpr std::chrono::seconds kRestartTimeout(120);

template <typename Request>
Request About(const std::string& job) {
  Request request;
  request.set_job(job);
  return request;
}

template <typename Response>
StatusOr<v1::Job> JobOf(StatusOr<Response> response) {
  HS_RETURN_IF_ERROR(response.status());
  return std::move(*response->mutable_job());
}

}  // namespace

StatusOr<Connection> Connection::Open(const Address& coordinator, const Credentials& credentials) {
  RouteGrpcLog(false);
  HS_ASSIGN_OR_RETURN(Channel channel, Channel::Open(coordinator, credentials));
  return Connection(std::make_shared<RpcChannel>(std::move(channel)));
}

Connection::Connection(const Address& coordinator) : Connection(*Open(coordinator, {})) {}

bool Connection::AwaitCoordinator(std::chrono::seconds timeout) {
  return channel_->grpc()->WaitForConnected(std::chrono::system_clock::now() + timeout);
}

StatusOr<v1::Job> Connection::Submit(const v1::SubmitJobRequest& request) {
  return JobOf(channel_->Call(&Service::SubmitJob, request));
}

StatusOr<v1::Job> Connection::Get(const std::string& job) {
  return JobOf(channel_->Call(&Service::GetJob, About<v1::GetJobRequest>(job)));
}

StatusOr<v1::Job> Connection::Cancel(const std::string& job, bool skip_checkpoint) {
  auto request = About<v1::CancelJobRequest>(job);
  request.set_skip_checkpoint(skip_checkpoint);
  return JobOf(channel_->Call(&Service::CancelJob, request));
}

StatusOr<v1::ResumeJobResponse> Connection::Resume(const v1::ResumeJobRequest& request) {
  return channel_->Call(&Service::ResumeJob, request);
}

StatusOr<v1::Job> Connection::Pause(const std::string& job) {
  return JobOf(channel_->Call(&Service::PauseJob, About<v1::PauseJobRequest>(job)));
}

StatusOr<v1::Job> Connection::Checkpoint(const std::string& job) {
  return JobOf(channel_->Call(&Service::CheckpointJob, About<v1::CheckpointJobRequest>(job)));
}

StatusOr<v1::Job> Connection::Export(const v1::ExportJobRequest& request) {
  return JobOf(channel_->Call(&Service::ExportJob, request));
}

StatusOr<v1::Job> Connection::Delete(const std::string& job) {
  // The call has no deadline, so this is what finds out that no one is there.
  HS_RETURN_IF_ERROR(Get(job).status());
  return JobOf(channel_->Call(&Service::DeleteJob, About<v1::DeleteJobRequest>(job), std::nullopt));
}

StatusOr<v1::UpdateJobResponse> Connection::Update(const std::string& job,
                                                   const v1::Amendment& amendment) {
  auto request = About<v1::UpdateJobRequest>(job);
  *request.mutable_amendment() = amendment;
  return channel_->Call(&Service::UpdateJob, request);
}

Status Connection::Cordon(const std::string& worker, bool lift) {
  v1::CordonWorkerRequest request;
  request.set_worker(worker);
  request.set_lift(lift);
  return channel_->Call(&Service::CordonWorker, request).status();
}

StatusOr<std::string> Connection::Logs(const std::string& job) {
  HS_ASSIGN_OR_RETURN(const v1::GetLogsResponse logs,
                      channel_->Call(&Service::GetLogs, About<v1::GetLogsRequest>(job)));
  return logs.text();
}

StatusOr<v1::ListJobsResponse> Connection::ListJobs(v1::ListJobsRequest request) {
  v1::ListJobsResponse all;
  do {
    HS_ASSIGN_OR_RETURN(const v1::ListJobsResponse page,
                        channel_->Call(&Service::ListJobs, request));
    all.mutable_jobs()->MergeFrom(page.jobs());
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return all;
}

StatusOr<v1::ListWorkersResponse> Connection::ListWorkers() {
  return channel_->Call(&Service::ListWorkers, v1::ListWorkersRequest());
}

StatusOr<v1::GetHistoryResponse> Connection::History(const std::string& job, int64_t after_index) {
  auto request = About<v1::GetHistoryRequest>(job);
  request.set_after_index(after_index);
  return channel_->Call(&Service::GetHistory, request);
}

Status Connection::ReadHistory(const v1::Job& job,
                               const std::function<void(const v1::GetHistoryResponse&)>& reader,
                               int64_t after_index) {
  for (int64_t done = after_index; done < job.history_size();) {
    HS_ASSIGN_OR_RETURN(const v1::GetHistoryResponse page, History(job.id(), done));
    if (page.events().empty()) break;
    reader(page);
    done = page.events().rbegin()->index();
  }
  return OkStatus();
}

StatusOr<v1::ProbeResult> Connection::RunProbe(const v1::Probe& probe) {
  // The call has no deadline, so this is what finds out that no one is there.
  HS_RETURN_IF_ERROR(ListWorkers().status());
  v1::RunProbeRequest request;
  *request.mutable_probe() = probe;
  HS_ASSIGN_OR_RETURN(v1::RunProbeResponse response,
                      channel_->Call(&Service::RunProbe, request, std::nullopt));
  return std::move(*response.mutable_result());
}

Status Connection::Watch(const std::string& job, int64_t after_index, const Watcher& watcher) {
  // A stream has no deadline, so this is what finds out that no one is there.
  HS_ASSIGN_OR_RETURN(const v1::Job found, Get(job));
  auto request = About<v1::WatchJobRequest>(found.id());
  request.set_after_index(after_index);
  while (true) {
    bool heard = false;
    Status ended = channel_->Try(std::nullopt, [&](grpc::ClientContext& context) {
      const auto stream = Service(channel_->grpc()).WatchJob(&context, request);
      for (v1::WatchJobResponse update; stream->Read(&update);) {
        heard = true;
        if (!update.events().empty()) request.set_after_index(update.events().rbegin()->index());
        if (watcher(update)) continue;
        context.TryCancel();
        stream->Finish();
        return grpc::Status::OK;
      }
      return stream->Finish();
    });
    if (heard && absl::IsUnauthenticated(ended)) continue;  // The file may have the next token.
    if (!absl::IsUnavailable(ended)) return ended;
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    if (AwaitCoordinator(std::chrono::seconds(3))) continue;
    Remark(fmt::format("lost the coordinator; waiting up to {} seconds for it",
                       kRestartTimeout.count()));
    if (!AwaitCoordinator(kRestartTimeout)) return ended;
  }
}

}  // namespace halfstep::cli
