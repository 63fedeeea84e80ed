#include <absl/cleanup/cleanup.h>
#include <google/protobuf/util/message_differencer.h>

#include <atomic>

#include "common/process/channel.h"
#include "common/process/log.h"
#include "common/remote_names.h"
#include "common/spec/job_file.h"
#include "common/spec/spec.h"
#include "common/spec/words.h"
#include "coordinator/server/event_loop.h"
#include "coordinator/server/services.h"
#include "coordinator/store/volume.h"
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
  JobService(EventLoop& loop, Authorizer& authorizer) : loop_(loop), authorizer_(authorizer) {}

  grpc::Status SubmitJob(grpc::ServerContext* call, const v1::SubmitJobRequest* request,
                         v1::SubmitJobResponse* response) override {
    return Answer(*call, Role::kSubmitter, response, [&] { return Submit(*request); });
  }

  grpc::Status CancelJob(grpc::ServerContext* call, const v1::CancelJobRequest* request,
                         v1::CancelJobResponse* response) override {
    return Command(*call, &Cluster::Cancel, *request, response);
  }

  grpc::Status ResumeJob(grpc::ServerContext* call, const v1::ResumeJobRequest* request,
                         v1::ResumeJobResponse* response) override {
    return Answer(*call, Role::kSubmitter, response, [&] { return Resume(*request); });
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
    return Answer(*call, Role::kSubmitter, response, [&] { return Export(*request); });
  }

  grpc::Status UpdateJob(grpc::ServerContext* call, const v1::UpdateJobRequest* request,
                         v1::UpdateJobResponse* response) override {
    return Command(*call, &Cluster::Update, *request, response);
  }

  grpc::Status CordonWorker(grpc::ServerContext* call, const v1::CordonWorkerRequest* request,
                            v1::CordonWorkerResponse* response) override {
    return Command(*call, &Cluster::Cordon, *request, response);
  }

  grpc::Status DeleteJob(grpc::ServerContext* call, const v1::DeleteJobRequest* request,
                         v1::DeleteJobResponse* response) override {
    return Answer(*call, Role::kSubmitter, response, [&] { return Delete(*request); });
  }

  grpc::Status ParseJob(grpc::ServerContext* call, const v1::ParseJobRequest* request,
                        v1::ParseJobResponse* response) override {
    return Answer(*call, Role::kSubmitter, response, [&] { return Parse(*request); });
  }

  grpc::Status RunProbe(grpc::ServerContext* call, const v1::RunProbeRequest* request,
                        v1::RunProbeResponse* response) override {
    return Answer(*call, Role::kSubmitter, response,
                  [&] { return Probe(*call, request->probe()); });
  }

  grpc::Status GetJob(grpc::ServerContext* call, const v1::GetJobRequest* request,
                      v1::GetJobResponse* response) override {
    return Answer(*call, Role::kViewer, response, [&] { return Get(*request); });
  }

  grpc::Status GetHistory(grpc::ServerContext* call, const v1::GetHistoryRequest* request,
                          v1::GetHistoryResponse* response) override {
    return Answer(*call, Role::kViewer, response, [&] { return History(*request); });
  }

  grpc::Status ListJobs(grpc::ServerContext* call, const v1::ListJobsRequest* request,
                        v1::ListJobsResponse* response) override {
    return Answer(*call, Role::kViewer, response, [&] {
      return loop_.Call([&](Cluster& cluster, Context&) { return cluster.jobs().List(*request); });
    });
  }

  grpc::Status ListWorkers(grpc::ServerContext* call, const v1::ListWorkersRequest* /*request*/,
                           v1::ListWorkersResponse* response) override {
    return Answer(*call, Role::kViewer, response, [&] {
      return StatusOr<v1::ListWorkersResponse>(
          loop_.Call([](Cluster& cluster, Context&) { return cluster.ListWorkers(); }));
    });
  }

  grpc::Status WatchJob(grpc::ServerContext* call, const v1::WatchJobRequest* request,
                        grpc::ServerWriter<v1::WatchJobResponse>* writer) override {
    if (const Status admitted = authorizer_.Admit(*call, Role::kViewer); !admitted.ok())
      return ToGrpc(admitted);
    const absl::Cleanup leave = [this] { --watchers_; };
    if (++watchers_ > kMaxWatchers) {
      return ToGrpc(Error(StatusCode::kResourceExhausted,
                          "{} clients are watching, which is the limit", kMaxWatchers));
    }
    return ToGrpc(Watch(*call, *request, *writer));
  }

 private:
  template <typename Response, typename Work>
  grpc::Status Answer(grpc::ServerContext& call, Role role, Response* response, Work work) {
    const Status admitted = authorizer_.Admit(call, role);
    StatusOr<Response> result = admitted.ok() ? work() : admitted;
    if (!result.ok()) return ToGrpc(result.status());
    *response = *std::move(result);
    return grpc::Status::OK;
  }

  template <typename Request, typename Response>
  grpc::Status Command(grpc::ServerContext& call,
                       StatusOr<Response> (Cluster::*method)(Context&, const Request&),
                       const Request& request, Response* response) {
    return Answer(call, Role::kSubmitter, response, [&] {
      return loop_.Call(
          [&](Cluster& cluster, Context& context) { return (cluster.*method)(context, request); });
    });
  }

  // Workers check again, but could not tell the caller at once.
  StatusOr<v1::SubmitJobResponse> Submit(const v1::SubmitJobRequest& request) {
    const Sandbox& sandbox = loop_.sandbox();
    for (const std::string& path : DataPaths(request.spec())) {
      if (sandbox.confines() && IsUrl(path))
        return Invalid(
            "{} is a URL, which jobs may not read here; `halfstep cp` puts files on the volume",
            path);
      HS_RETURN_IF_ERROR(sandbox.LocateInput(path).status());
    }
    if (!request.folder().empty()) {
      const JobFolder folder{sandbox.volume / request.folder()};
      HS_RETURN_IF_ERROR(CheckWritable(sandbox, folder));
      HS_RETURN_IF_ERROR(CheckFolderIsFree(folder));
    }
    return loop_.Call(
        [&](Cluster& cluster, Context& context) { return cluster.Submit(context, request); });
  }

  // Refuses to take a job's model from under another job that starts from it.
  Status CheckModelIsUnused(const std::string& job) {
    HS_ASSIGN_OR_RETURN(const v1::WatchJobResponse read, loop_.Read(job, 0, 0));
    const JobFolder folder{loop_.sandbox().volume / read.job().folder()};
    HS_RETURN_IF_ERROR(
        CheckNotRead(loop_.sandbox(), loop_.Uses(), folder.adapter(), read.job().id()));
    return CheckNotRead(loop_.sandbox(), loop_.Uses(), folder.model(), read.job().id());
  }

  StatusOr<v1::ResumeJobResponse> Resume(const v1::ResumeJobRequest& request) {
    HS_RETURN_IF_ERROR(CheckModelIsUnused(request.job()));
    return loop_.Call(
        [&](Cluster& cluster, Context& context) { return cluster.Resume(context, request); });
  }

  StatusOr<v1::ExportJobResponse> Export(const v1::ExportJobRequest& request) {
    HS_RETURN_IF_ERROR(CheckModelIsUnused(request.job()));
    return loop_.Call(
        [&](Cluster& cluster, Context& context) { return cluster.Export(context, request); });
  }

  StatusOr<v1::DeleteJobResponse> Delete(const v1::DeleteJobRequest& request) {
    HS_RETURN_IF_ERROR(CheckModelIsUnused(request.job()));
    HS_ASSIGN_OR_RETURN(v1::DeleteJobResponse response,
                        loop_.Call([&](Cluster& cluster, Context& context) {
                          return cluster.Delete(context, request);
                        }));
    const v1::Job& job = response.job();
    Log(Severity::kInfo, "deleted {} ({}), and its files in {}", job.id(), job.spec().name(),
        job.folder());
    const Status removed = RemoveJobFiles(loop_.sandbox(), job);
    if (removed.ok()) return response;
    return Error(StatusCode::kInternal, "{} is forgotten, but some of its files are left: {}",
                 response.job().id(), Message(removed));
  }

  StatusOr<v1::GetJobResponse> Get(const v1::GetJobRequest& request) {
    HS_ASSIGN_OR_RETURN(v1::WatchJobResponse read, loop_.Read(request.job(), 0, 0));
    v1::GetJobResponse response;
    response.mutable_job()->Swap(read.mutable_job());
    return response;
  }

  StatusOr<v1::GetHistoryResponse> History(const v1::GetHistoryRequest& request) {
    const int size = request.page_size();
    if (size < 0) return Invalid("page_size is {}, but must not be negative", size);
    HS_ASSIGN_OR_RETURN(
        v1::WatchJobResponse read,
        loop_.Read(request.job(), request.after_index(),
                   size == 0 ? kMaxEventsPerPage : std::min(size, kMaxEventsPerPage)));
    v1::GetHistoryResponse response;
    response.mutable_events()->Swap(read.mutable_events());
    return response;
  }

  // Each call that waits has a worker or the promise of one, which bounds them.
  StatusOr<v1::RunProbeResponse> Probe(const grpc::ServerContext& call, const v1::Probe& probe) {
    HS_ASSIGN_OR_RETURN(const int64_t number, loop_.Call([&](Cluster& cluster, Context& context) {
      return cluster.StartProbe(context, probe);
    }));
    std::optional<StatusOr<v1::ProbeResult>> result;
    while (!result) {
      absl::SleepFor(kWatchInterval);
      result = loop_.Call([&](Cluster& cluster, Context& context) {
        auto ended = call.IsCancelled() ? absl::UnavailableError("the call was cancelled")
                                        : cluster.probes().Peek(number);
        if (ended) cluster.probes().Forget(context, number);
        return ended;
      });
    }
    v1::RunProbeResponse response;
    HS_ASSIGN_OR_RETURN(*response.mutable_result(), *std::move(result));
    return response;
  }

  Status Watch(const grpc::ServerContext& call, v1::WatchJobRequest cursor,
               grpc::ServerWriter<v1::WatchJobResponse>& writer) {
    v1::Job sent;
    while (!call.IsCancelled()) {
      HS_RETURN_IF_ERROR(authorizer_.Check(call, Role::kViewer));
      HS_ASSIGN_OR_RETURN(const v1::WatchJobResponse update,
                          loop_.Read(cursor.job(), cursor.after_index(), kMaxEventsPerPage));
      const bool news = !update.events().empty() ||
                        !google::protobuf::util::MessageDifferencer::Equals(update.job(), sent);
      if (news && !writer.Write(update)) break;
      sent = update.job();
      cursor.set_job(sent.id());  // A name might come to stand for a newer job.
      if (!update.events().empty()) cursor.set_after_index(update.events().rbegin()->index());
      if (update.events_size() == kMaxEventsPerPage) continue;
      if (HasEnded(sent.state())) return OkStatus();
      absl::SleepFor(kWatchInterval);
    }
    return absl::UnavailableError("the stream was closed");
  }

  EventLoop& loop_;
  Authorizer& authorizer_;
  std::atomic<int> watchers_ = 0;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeJobService(EventLoop& loop, Authorizer& authorizer) {
  return std::make_unique<JobService>(loop, authorizer);
}

}  // namespace halfstep::coordinator
