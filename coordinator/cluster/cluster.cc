#include "coordinator/cluster/cluster.h"

#include <absl/strings/numbers.h>

#include <algorithm>

#include "common/checksum.h"
#include "common/spec/json.h"
#include "common/spec/spec.h"
#include "common/spec/words.h"
#include "common/text.h"

namespace halfstep::coordinator {
namespace {

constexpr size_t kMaxKeyBytes = 128;

constexpr size_t kMaxPageBytes = 2 << 20;  // With one more job it still fits in a message.

StatusOr<std::string> CleanFolder(const std::string& folder) {
  const Path path = (Path(folder) / "").lexically_normal();
  if (path.is_absolute() || *path.begin() == ".." || HasControlCharacter(folder) ||
      folder.size() > 1024) {
    return Invalid("folder is \"{}\", but must be a relative path inside the shared volume",
                   folder);
  }
  return path.has_parent_path() ? path.parent_path().string() : ".";
}

// Through JSON, because protobuf's bytes differ with the order of a map.
std::string ChecksumOfRequest(const v1::SubmitJobRequest& request) {
  return ChecksumOf(Dump(ToJson(request)));
}

template <typename Response>
Response WithJob(const Job& job) {
  Response response;
  *response.mutable_job() = job.view();
  return response;
}

template <typename Response>
Status Relate(const StatusOr<Job::Changes>& changes, Response& response) {
  if (changes.ok()) response.mutable_changes()->Assign(changes->begin(), changes->end());
  return changes.status();
}

}  // namespace

Cluster::Cluster(Context& context, Sandbox sandbox, SavedState saved, Timeouts timeouts,
                 std::string tag)
    : sandbox_(std::move(sandbox)),
      timeouts_(timeouts),
      tag_(std::move(tag)),
      last_tick_(context.now),
      cordons_(std::move(saved.cordons)) {
  for (store::v1::JobRecord& record : saved.jobs) {
    last_number_ = record.number();
    if (record.deleted()) continue;
    worker::v1::ProgressRecord& progress_record = saved.progress_records[record.job().id()];
    Job& job = Add(std::move(record), std::move(progress_record));
    if (!job.stopped()) job.Enqueue(context, timeouts_.reconnect);
    if (!job.ended()) live_.insert(job.record().number());
  }
  Schedule(context);
}

Job& Cluster::Add(store::v1::JobRecord&& record, worker::v1::ProgressRecord&& progress_record) {
  const int64_t number = record.number();
  by_id_[record.job().id()] = number;
  by_folder_[record.job().folder()] = number;
  if (!record.idempotency_key().empty()) by_key_[record.idempotency_key()] = number;
  return jobs_.try_emplace(number, std::move(record), std::move(progress_record), sandbox_)
      .first->second;
}

Status Cluster::CheckRoom() const {
  if (live_.size() < kMaxLiveJobs) return OkStatus();
  return Error(StatusCode::kResourceExhausted,
               "{} jobs are queued, running or paused, which is the limit", kMaxLiveJobs);
}

StatusOr<v1::SubmitJobResponse> Cluster::Submit(Context& context,
                                                const v1::SubmitJobRequest& request) {
  const std::string& key = request.idempotency_key();
  if (key.size() > kMaxKeyBytes) return Invalid("idempotency_key is over {} bytes", kMaxKeyBytes);
  store::v1::JobRecord record;
  v1::Job& view = *record.mutable_job();
  HS_ASSIGN_OR_RETURN(*view.mutable_spec(), ResolveSpec(request.spec()));
  record.set_idempotency_key(key);
  record.set_request_checksum(ChecksumOfRequest(request));
  if (const auto earlier = by_key_.find(key); earlier != by_key_.end()) {
    const Job& job = jobs_.at(earlier->second);
    if (job.record().request_checksum() == record.request_checksum())
      return WithJob<v1::SubmitJobResponse>(job);
    return Error(StatusCode::kAlreadyExists,
                 "the idempotency key \"{}\" was used for {}, which is a different job", key,
                 job.view().id());
  }
  HS_RETURN_IF_ERROR(CheckRoom());

  record.set_number(last_number_ + 1);
  view.set_id(fmt::format("job-{}", record.number()));
  const std::string time = absl::FormatTime("%Y%m%d-%H%M%S", context.now, absl::UTCTimeZone());
  HS_ASSIGN_OR_RETURN(
      *view.mutable_folder(),
      CleanFolder(request.folder().empty() ? fmt::format("jobs/{}-{}{}", view.id(), time, tag_)
                                           : request.folder()));
  if (const auto owner = by_folder_.find(view.folder()); owner != by_folder_.end()) {
    return Error(StatusCode::kAlreadyExists, "the folder {} belongs to {}", view.folder(),
                 jobs_.at(owner->second).view().id());
  }
  live_.insert(++last_number_);
  Job& job = Add(std::move(record));
  job.Enqueue(context);
  Schedule(context);
  return WithJob<v1::SubmitJobResponse>(job);
}

template <typename Response, typename Command>
StatusOr<Response> Cluster::Tell(Context& context, const std::string& name, Command command) {
  HS_ASSIGN_OR_RETURN(const int64_t number, NumberOf(name));
  Job& job = jobs_.at(number);
  Response response;
  HS_RETURN_IF_ERROR(command(job, response));
  if (!job.ended()) live_.insert(number);
  Reclaim(job);
  Schedule(context);
  *response.mutable_job() = job.view();
  return response;
}

StatusOr<v1::CancelJobResponse> Cluster::Cancel(Context& context,
                                                const v1::CancelJobRequest& request) {
  HS_RETURN_IF_ERROR(CheckUnambiguous(request.job(), /*live_only=*/true));
  return Tell<v1::CancelJobResponse>(context, request.job(), [&](Job& job, auto& /*response*/) {
    return job.Cancel(context, request.skip_checkpoint());
  });
}

StatusOr<v1::PauseJobResponse> Cluster::Pause(Context& context,
                                              const v1::PauseJobRequest& request) {
  return Tell<v1::PauseJobResponse>(
      context, request.job(), [&](Job& job, auto& /*response*/) { return job.Pause(context); });
}

StatusOr<v1::CheckpointJobResponse> Cluster::Checkpoint(Context& context,
                                                        const v1::CheckpointJobRequest& request) {
  return Tell<v1::CheckpointJobResponse>(context, request.job(), [&](Job& job, auto& /*response*/) {
    return job.Checkpoint(context);
  });
}

StatusOr<v1::ExportJobResponse> Cluster::Export(Context& context,
                                                const v1::ExportJobRequest& request) {
  return Tell<v1::ExportJobResponse>(context, request.job(), [&](Job& job, auto& /*response*/) {
    if (job.ended()) HS_RETURN_IF_ERROR(CheckRoom());
    return job.Export(context);
  });
}

StatusOr<v1::UpdateJobResponse> Cluster::Update(Context& context,
                                                const v1::UpdateJobRequest& request) {
  return Tell<v1::UpdateJobResponse>(context, request.job(), [&](Job& job, auto& response) {
    return Relate(job.Update(context, request.amendment()), response);
  });
}

StatusOr<v1::ResumeJobResponse> Cluster::Resume(Context& context,
                                                const v1::ResumeJobRequest& request) {
  return Tell<v1::ResumeJobResponse>(context, request.job(), [&](Job& job, auto& response) {
    if (job.ended()) HS_RETURN_IF_ERROR(CheckRoom());
    return Relate(job.Resume(context, request), response);
  });
}

StatusOr<v1::DeleteJobResponse> Cluster::Delete(Context& context,
                                                const v1::DeleteJobRequest& request) {
  HS_RETURN_IF_ERROR(CheckUnambiguous(request.job(), /*live_only=*/false));
  HS_ASSIGN_OR_RETURN(const int64_t number, NumberOf(request.job()));
  const Job& job = jobs_.at(number);
  if (!job.ended()) {
    return Error(StatusCode::kFailedPrecondition, "{} is {}; end it first, with `halfstep cancel`",
                 job.view().id(), WordFor(job.view().state()));
  }
  auto response = WithJob<v1::DeleteJobResponse>(job);
  SaveJob save;
  save.record.set_number(number);
  save.record.mutable_job()->set_id(job.view().id());
  save.record.set_deleted(true);
  context.effects.emplace_back(std::move(save));
  by_id_.erase(job.view().id());
  by_key_.erase(job.record().idempotency_key());
  by_folder_.erase(job.view().folder());
  jobs_.erase(number);
  return response;
}

StatusOr<int64_t> Cluster::StartProbe(Context& context, const v1::Probe& probe) {
  worker::v1::ProbeTask task;
  HS_ASSIGN_OR_RETURN(*task.mutable_probe(), ProbeRunner::Resolve(probe));
  sandbox_.CopyTo(task);
  const int64_t number = probes_.Add(std::move(task));
  Schedule(context);
  const std::optional<StatusOr<v1::ProbeResult>> refusal = probes_.Peek(number);
  if (!refusal) return number;
  probes_.Forget(context, number);
  return refusal->status();
}

StatusOr<int64_t> Cluster::NumberOf(const std::string& job) const {
  const std::string id = job.substr(job.starts_with(kIdPrefix) ? kIdPrefix.size() : 0);
  if (const auto found = by_id_.find(id); found != by_id_.end()) return found->second;
  const std::string name = Printable(job);
  for (auto named = jobs_.rbegin(); named != jobs_.rend(); ++named) {
    if (named->second.view().spec().name() == name) return named->first;
  }
  return Error(StatusCode::kNotFound,
               "no job has the id or name \"{}\"; `halfstep list` shows them", job);
}

Status Cluster::CheckUnambiguous(const std::string& job, bool live_only) const {
  HS_ASSIGN_OR_RETURN(const int64_t chosen, NumberOf(job));
  const std::string& id = jobs_.at(chosen).view().id();
  if (job == ById(id)) return OkStatus();
  const std::string name = Printable(job);
  for (const auto& [number, other] : jobs_) {
    if (number == chosen || other.view().spec().name() != name || (live_only && other.ended()))
      continue;
    return Invalid("\"{0}\" could mean {1} or {2}; say which, as {3} or {4}", job, id,
                   other.view().id(), ById(id), ById(other.view().id()));
  }
  return OkStatus();
}

StatusOr<const v1::Job*> Cluster::Get(const std::string& job) const {
  HS_ASSIGN_OR_RETURN(const int64_t number, NumberOf(job));
  return &jobs_.at(number).view();
}

StatusOr<v1::ListJobsResponse> Cluster::ListJobs(const v1::ListJobsRequest& request) const {
  if (request.page_size() < 0)
    return Invalid("page_size is {}, but must not be negative", request.page_size());
  const int size = request.page_size() == 0 ? 100 : std::min(request.page_size(), 1000);
  // The token is the number of the next job, so jobs that arrive between pages shift nothing.
  int64_t next = std::numeric_limits<int64_t>::max();
  if (!request.page_token().empty() &&
      !(absl::SimpleAtoi(request.page_token(), &next) && next > 0 && next <= last_number_)) {
    return Invalid("page_token \"{}\" did not come from ListJobs", request.page_token());
  }
  v1::ListJobsResponse response;
  size_t bytes = 0;
  for (auto job = std::reverse_iterator(jobs_.upper_bound(next)); job != jobs_.rend(); ++job) {
    if (response.jobs_size() == size || bytes > kMaxPageBytes) {
      response.set_next_page_token(std::to_string(job->first));
      break;
    }
    bytes += (*response.add_jobs() = job->second.view()).ByteSizeLong();
  }
  return response;
}

std::vector<const v1::Job*> Cluster::LiveJobs() const {
  std::vector<const v1::Job*> jobs;
  jobs.reserve(live_.size());
  for (const int64_t number : live_) jobs.push_back(&jobs_.at(number).view());
  return jobs;
}

std::vector<const v1::Job*> Cluster::AllJobs() const {
  std::vector<const v1::Job*> jobs;
  jobs.reserve(jobs_.size());
  for (const auto& [number, job] : jobs_) jobs.push_back(&job.view());
  return jobs;
}

void Cluster::OnFolderOpened(Context& context, const std::string& job_id,
                             StatusOr<FolderContents> contents) {
  Job& job = jobs_.at(by_id_.at(job_id));
  job.OnFolderOpened(context, std::move(contents));
  Settle(context, job);
}

void Cluster::OnCommitted(Context& context, const std::string& job_id, const Status& status) {
  Job& job = jobs_.at(by_id_.at(job_id));
  job.OnCommitted(context, status);
  Settle(context, job);
}

}  // namespace halfstep::coordinator
