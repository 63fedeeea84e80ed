#include <absl/cleanup/cleanup.h>
#include <google/protobuf/util/message_differencer.h>

#include <atomic>

#include "common/job/words.h"
#include "common/process/channel.h"
#include "coordinator/server/services.h"
#include "coordinator/server/shell.h"
#include "halfstep/v1/job_service.grpc.pb.h"

namespace halfstep::coordinator {
namespace {

constexpr int kMostWatchers = 256;
constexpr int kMostEventsPerPage = 1000;
// A watcher reads the store at its own pace. Waking it for every step would take time from workers
// on the same machine.
constexpr absl::Duration kWatchInterval = absl::Milliseconds(100);

template <typename Response>
grpc::Status Reply(StatusOr<Response> result, Response* response) {
  if (!result.ok()) return ToGrpc(result.status());
  *response = *std::move(result);
  return grpc::Status::OK;
}

class JobService final : public v1::JobService::Service {
 public:
  explicit JobService(Shell& shell) : shell_(shell) {}

  grpc::Status SubmitJob(grpc::ServerContext* /*call*/, const v1::SubmitJobRequest* request,
                         v1::SubmitJobResponse* response) override {
    return Command(&Cluster::Submit, *request, response);
  }

  grpc::Status CancelJob(grpc::ServerContext* /*call*/, const v1::CancelJobRequest* request,
                         v1::CancelJobResponse* response) override {
    return Command(&Cluster::Cancel, *request, response);
  }

  grpc::Status ResumeJob(grpc::ServerContext* /*call*/, const v1::ResumeJobRequest* request,
                         v1::ResumeJobResponse* response) override {
    return Command(&Cluster::Resume, *request, response);
  }

  grpc::Status PauseJob(grpc::ServerContext* /*call*/, const v1::PauseJobRequest* request,
                        v1::PauseJobResponse* response) override {
    return Command(&Cluster::Pause, *request, response);
  }

  grpc::Status CheckpointJob(grpc::ServerContext* /*call*/, const v1::CheckpointJobRequest* request,
                             v1::CheckpointJobResponse* response) override {
    return Command(&Cluster::Checkpoint, *request, response);
  }

  grpc::Status ExportJob(grpc::ServerContext* /*call*/, const v1::ExportJobRequest* request,
                         v1::ExportJobResponse* response) override {
    return Command(&Cluster::Export, *request, response);
  }

  grpc::Status UpdateJob(grpc::ServerContext* /*call*/, const v1::UpdateJobRequest* request,
                         v1::UpdateJobResponse* response) override {
    return Command(&Cluster::Update, *request, response);
  }

  grpc::Status CordonWorker(grpc::ServerContext* /*call*/, const v1::CordonWorkerRequest* request,
                            v1::CordonWorkerResponse* response) override {
    return Command(&Cluster::Cordon, *request, response);
  }

  grpc::Status GetJob(grpc::ServerContext* /*call*/, const v1::GetJobRequest* request,
                      v1::GetJobResponse* response) override {
    StatusOr<v1::WatchJobResponse> read = shell_.Read(request->job(), 0, 0);
    if (read.ok()) response->mutable_job()->Swap(read->mutable_job());
    return ToGrpc(read.status());
  }

  grpc::Status ListJobs(grpc::ServerContext* /*call*/, const v1::ListJobsRequest* request,
                        v1::ListJobsResponse* response) override {
    return Reply(
        shell_.Call([&](Cluster& cluster, Context&) { return cluster.ListJobs(*request); }),
        response);
  }

  grpc::Status ListWorkers(grpc::ServerContext* /*call*/, const v1::ListWorkersRequest* /*request*/,
                           v1::ListWorkersResponse* response) override {
    *response = shell_.Call([](Cluster& cluster, Context&) { return cluster.ListWorkers(); });
    return grpc::Status::OK;
  }

  grpc::Status GetHistory(grpc::ServerContext* /*call*/, const v1::GetHistoryRequest* request,
                          v1::GetHistoryResponse* response) override {
    const int size = request->page_size();
    if (size < 0) return ToGrpc(Invalid("page_size is {}, but must not be negative", size));
    StatusOr<v1::WatchJobResponse> read =
        shell_.Read(request->job(), request->after_index(),
                    size == 0 ? kMostEventsPerPage : std::min(size, kMostEventsPerPage));
    if (read.ok()) response->mutable_events()->Swap(read->mutable_events());
    return ToGrpc(read.status());
  }

  grpc::Status WatchJob(grpc::ServerContext* call, const v1::WatchJobRequest* request,
                        grpc::ServerWriter<v1::WatchJobResponse>* writer) override {
    const absl::Cleanup leave = [this] { --watchers_; };
    if (++watchers_ > kMostWatchers) {
      return ToGrpc(Error(StatusCode::kResourceExhausted,
                          "{} clients are watching, which is the limit", kMostWatchers));
    }
    return ToGrpc(Watch(*call, *request, *writer));
  }

  // Each call that waits has a worker or the promise of one, which bounds them.
  grpc::Status RunProbe(grpc::ServerContext* call, const v1::RunProbeRequest* request,
                        v1::RunProbeResponse* response) override {
    const StatusOr<int64_t> number = shell_.Call([&](Cluster& cluster, Context& context) {
      return cluster.StartProbe(context, request->probe());
    });
    if (!number.ok()) return ToGrpc(number.status());
    std::optional<StatusOr<v1::ProbeResult>> result;
    while (!result) {
      absl::SleepFor(kWatchInterval);
      result = shell_.Call([&](Cluster& cluster, Context& context) {
        auto ended = call->IsCancelled() ? absl::UnavailableError("the call was cancelled")
                                         : cluster.probes().Peek(*number);
        if (ended) cluster.probes().Forget(context, *number);
        return ended;
      });
    }
    return Reply(*std::move(result), response->mutable_result());
  }

 private:
  template <typename Request, typename Response>
  grpc::Status Command(StatusOr<Response> (Cluster::*method)(Context&, const Request&),
                       const Request& request, Response* response) {
    return Reply(shell_.Call([&](Cluster& cluster, Context& context) {
      return (cluster.*method)(context, request);
    }),
                 response);
  }

  Status Watch(const grpc::ServerContext& call, v1::WatchJobRequest cursor,
               grpc::ServerWriter<v1::WatchJobResponse>& writer) {
    v1::Job sent;
    while (!call.IsCancelled()) {
      HS_ASSIGN_OR_RETURN(const v1::WatchJobResponse update,
                          shell_.Read(cursor.job(), cursor.after_index(), kMostEventsPerPage));
      const bool news = !update.events().empty() ||
                        !google::protobuf::util::MessageDifferencer::Equals(update.job(), sent);
      if (news && !writer.Write(update)) break;
      sent = update.job();
      cursor.set_job(sent.id());  // A name might come to stand for a newer job.
      if (!update.events().empty()) cursor.set_after_index(update.events().rbegin()->index());
      if (update.events_size() == kMostEventsPerPage) continue;
      if (HasEnded(sent.state())) return OkStatus();
      absl::SleepFor(kWatchInterval);
    }
    return absl::UnavailableError("the stream was closed");
  }

  Shell& shell_;
  std::atomic<int> watchers_ = 0;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeJobService(Shell& shell) {
  return std::make_unique<JobService>(shell);
}

}  // namespace halfstep::coordinator
