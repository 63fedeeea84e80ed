#include <absl/cleanup/cleanup.h>
#include <google/protobuf/util/message_differencer.h>

#include <atomic>

#include "common/process/channel.h"
#include "common/spec/job_file.h"
#include "common/spec/spec.h"
#include "common/spec/words.h"
#include "coordinator/server/job_commands.h"
#include "coordinator/server/services.h"
#include "halfstep/v1/job_service.grpc.pb.h"

namespace halfstep::coordinator {
namespace {

constexpr int kMaxWatchers = 256;
constexpr int kMaxEventsPerPage = 1000;
// A watcher reads the store at its own pace. Waking it for every step would take time from workers
// on the same machine.
constexpr absl::Duration kWatchInterval = absl::Milliseconds(100);

StatusOr<v1::ParseJobResponse> Parse(const v1::ParseJobRequest& request) {
  constexpr int kMaxOverrides = 100;
  if (request.overrides_size() > kMaxOverrides || request.ByteSizeLong() > kMaxSpecBytes)
    return Invalid("a job may have {} and {} overrides", FormatBytes(kMaxSpecBytes), kMaxOverrides);
  const std::vector<std::string> overrides(request.overrides().begin(), request.overrides().end());
  v1::ParseJobResponse response;
  if (!request.has_text()) {
    HS_ASSIGN_OR_RETURN(*response.mutable_amendment(), ReadAmendment(overrides));
    return response;
  }
  HS_ASSIGN_OR_RETURN(JobFile file,
                      ParseJobText(request.text(), overrides, request.default_name()));
  *response.mutable_spec() = std::move(file.spec);
  response.mutable_notes()->Assign(file.notes.begin(), file.notes.end());
  return response;
}

class JobService final : public v1::JobService::Service {
 public:
  JobService(EventLoop& loop, CallAuthorizer& authorizer) : loop_(loop), authorizer_(authorizer) {}

  grpc::Status SubmitJob(grpc::ServerContext* call, const v1::SubmitJobRequest* request,
                         v1::SubmitJobResponse* response) override {
    return Command(*call, &coordinator::SubmitJob, *request, response);
  }

  grpc::Status CancelJob(grpc::ServerContext* call, const v1::CancelJobRequest* request,
                         v1::CancelJobResponse* response) override {
    return Command(*call, &Cluster::Cancel, *request, response);
  }

  grpc::Status ResumeJob(grpc::ServerContext* call, const v1::ResumeJobRequest* request,
                         v1::ResumeJobResponse* response) override {
    return Command(*call, &coordinator::ResumeJob, *request, response);
  }

  grpc::Status PauseJob(grpc::ServerContext* call, const v1::PauseJobRequest* request,
                        v1::PauseJobResponse* response) override {
    return Command(*call, &Cluster::Pause, *request, response);
  }

  grpc::Status CheckpointJob(grpc::ServerContext* call, const v1::CheckpointJobRequest* request,
                             v1::CheckpointJobResponse* response) override {
    return Command(*call, &Cluster::Checkpoint, *request, response);
  }

  grpc::Status ExportJob(grpc::ServerContext* call, const v1::ExportJobRequest* request,
                         v1::ExportJobResponse* response) override {
    return Command(*call, &coordinator::ExportJob, *request, response);
  }

  grpc::Status UpdateJob(grpc::ServerContext* call, const v1::UpdateJobRequest* request,
                         v1::UpdateJobResponse* response) override {
    return Command(*call, &Cluster::Update, *request, response);
  }

  grpc::Status CordonWorker(grpc::ServerContext* call, const v1::CordonWorkerRequest* request,
                            v1::CordonWorkerResponse* response) override {
    return Command(*call, &coordinator::CordonWorker, *request, response);
  }

  grpc::Status DeleteJob(grpc::ServerContext* call, const v1::DeleteJobRequest* request,
                         v1::DeleteJobResponse* response) override {
    return Command(*call, &coordinator::DeleteJob, *request, response);
  }

  grpc::Status ParseJob(grpc::ServerContext* call, const v1::ParseJobRequest* request,
                        v1::ParseJobResponse* response) override {
    return Answer(*call, Role::kSubmitter, response,
                  [&](const Caller&) { return Parse(*request); });
  }

  grpc::Status RunProbe(grpc::ServerContext* call, const v1::RunProbeRequest* request,
                        v1::RunProbeResponse* response) override {
    return Answer(*call, Role::kSubmitter, response,
                  [&](const Caller& caller) { return Probe(*call, caller, request->probe()); });
  }

  grpc::Status GetJob(grpc::ServerContext* call, const v1::GetJobRequest* request,
                      v1::GetJobResponse* response) override {
    return Answer(*call, Role::kViewer, response,
                  [&](const Caller& caller) { return Get(caller, *request); });
  }

  grpc::Status GetHistory(grpc::ServerContext* call, const v1::GetHistoryRequest* request,
                          v1::GetHistoryResponse* response) override {
    return Answer(*call, Role::kViewer, response,
                  [&](const Caller& caller) { return History(caller, *request); });
  }

  grpc::Status GetLogs(grpc::ServerContext* call, const v1::GetLogsRequest* request,
                       v1::GetLogsResponse* response) override {
    return Answer(*call, Role::kViewer, response,
                  [&](const Caller& caller) { return Logs(caller, *request); });
  }

  grpc::Status ListJobs(grpc::ServerContext* call, const v1::ListJobsRequest* request,
                        v1::ListJobsResponse* response) override {
    return Answer(*call, Role::kViewer, response, [&](const Caller&) {
      return loop_.Call([&](Cluster& cluster, Context&) { return cluster.jobs().List(*request); });
    });
  }

  grpc::Status ListWorkers(grpc::ServerContext* call, const v1::ListWorkersRequest* /*request*/,
                           v1::ListWorkersResponse* response) override {
    return Answer(*call, Role::kViewer, response, [&](const Caller&) {
      return StatusOr<v1::ListWorkersResponse>(
          loop_.Call([](Cluster& cluster, Context&) { return cluster.ListWorkers(); }));
    });
  }

  grpc::Status WatchJob(grpc::ServerContext* call, const v1::WatchJobRequest* request,
                        grpc::ServerWriter<v1::WatchJobResponse>* writer) override {
    if (const Status admitted = authorizer_.Admit(*call, Role::kViewer).status(); !admitted.ok())
      return ToGrpc(admitted);
    const absl::Cleanup leave = [this] { --watchers_; };
    if (++watchers_ > kMaxWatchers) {
      return ToGrpc(Error(StatusCode::kResourceExhausted,
                          "{} clients are watching, which is the limit", kMaxWatchers));
    }
    return ToGrpc(Watch(*call, *request, *writer));
  }

 private:
  // `work` takes the Caller.
  template <typename Response, typename Work>
  grpc::Status Answer(grpc::ServerContext& call, Role role, Response* response, Work work) {
    const StatusOr<Caller> caller = authorizer_.Admit(call, role);
    StatusOr<Response> result = caller.ok() ? work(*caller) : caller.status();
    if (!result.ok()) return ToGrpc(result.status());
    *response = *std::move(result);
    return grpc::Status::OK;
  }

  template <typename Request, typename Response>
  grpc::Status Command(grpc::ServerContext& call,
                       StatusOr<Response> (Cluster::*method)(Context&, const Request&),
                       const Request& request, Response* response) {
    return Answer(call, Role::kSubmitter, response,
                  [&](const Caller& caller) { return loop_.Order(caller, method, request); });
  }

  template <typename Request, typename Response>
  grpc::Status Command(grpc::ServerContext& call,
                       StatusOr<Response> (*command)(EventLoop&, const Caller&, const Request&),
                       const Request& request, Response* response) {
    return Answer(call, Role::kSubmitter, response,
                  [&](const Caller& caller) { return command(loop_, caller, request); });
  }

  StatusOr<v1::GetLogsResponse> Logs(const Caller& caller, const v1::GetLogsRequest& request) {
    HS_ASSIGN_OR_RETURN(const v1::WatchJobResponse read, loop_.Read(caller, request.job(), 0, 0));
    v1::GetLogsResponse response;
    response.set_text(RepairUtf8(loop_.logs().Read(read.job().id())));
    return response;
  }

  StatusOr<v1::GetJobResponse> Get(const Caller& caller, const v1::GetJobRequest& request) {
    HS_ASSIGN_OR_RETURN(v1::WatchJobResponse read, loop_.Read(caller, request.job(), 0, 0));
    v1::GetJobResponse response;
    response.mutable_job()->Swap(read.mutable_job());
    return response;
  }

  StatusOr<v1::GetHistoryResponse> History(const Caller& caller,
                                           const v1::GetHistoryRequest& request) {
    const int size = request.page_size();
    if (size < 0) return Invalid("page_size is {}, but must not be negative", size);
    HS_ASSIGN_OR_RETURN(
        v1::WatchJobResponse read,
        loop_.Read(caller, request.job(), request.after_index(),
                   size == 0 ? kMaxEventsPerPage : std::min(size, kMaxEventsPerPage)));
    v1::GetHistoryResponse response;
    response.mutable_events()->Swap(read.mutable_events());
    return response;
  }

  StatusOr<v1::RunProbeResponse> Probe(const grpc::ServerContext& call, const Caller& caller,
                                       const v1::Probe& probe) {
    v1::RunProbeResponse response;
    HS_ASSIGN_OR_RETURN(
        *response.mutable_result(),
        coordinator::RunProbe(loop_, caller, probe, [&] { return !call.IsCancelled(); }));
    return response;
  }

  Status Watch(const grpc::ServerContext& call, v1::WatchJobRequest cursor,
               grpc::ServerWriter<v1::WatchJobResponse>& writer) {
    v1::Job sent;
    while (!call.IsCancelled()) {
      HS_ASSIGN_OR_RETURN(const Caller caller, authorizer_.Check(call, Role::kViewer));
      HS_ASSIGN_OR_RETURN(
          const v1::WatchJobResponse update,
          loop_.Read(caller, cursor.job(), cursor.after_index(), kMaxEventsPerPage));
      const bool news = !update.events().empty() ||
                        !google::protobuf::util::MessageDifferencer::Equals(update.job(), sent);
      if (news && !writer.Write(update)) break;
      sent = update.job();
      cursor.set_job(ById(sent.id()));  // A name might come to stand for a newer job.
      if (!update.events().empty()) cursor.set_after_index(update.events().rbegin()->index());
      if (update.events_size() == kMaxEventsPerPage) continue;
      if (HasEnded(sent.state())) return OkStatus();
      absl::SleepFor(kWatchInterval);
    }
    return absl::UnavailableError("the stream was closed");
  }

  EventLoop& loop_;
  CallAuthorizer& authorizer_;
  std::atomic<int> watchers_ = 0;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeJobService(EventLoop& loop, CallAuthorizer& authorizer) {
  return std::make_unique<JobService>(loop, authorizer);
}

}  // namespace halfstep::coordinator
