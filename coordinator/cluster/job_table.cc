#include "coordinator/cluster/job_table.h"

#include <absl/strings/numbers.h>

#include <algorithm>
#include <ranges>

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
      folder.size() > 1024)
    return Invalid("folder is \"{}\", but must be a relative path inside the shared volume",
                   folder);
  return path.has_parent_path() ? path.parent_path().string() : ".";
}

}  // namespace

Status JobTable::CheckInvariants() const {
  if (by_id_.size() != jobs_.size() || by_folder_.size() != jobs_.size())
    return absl::InternalError("two jobs share an id or a folder");
  for (const auto& [number, job] : jobs_) {
    if (job.ended() == live_.contains(number))
      return absl::InternalError("the queue does not have exactly the jobs that have not ended");
    HS_RETURN_IF_ERROR(Annotate(job.parts().CheckInvariants(), job.view().id()));
  }
  return OkStatus();
}

StatusOr<int64_t> JobTable::NumberOf(const std::string& name, const std::string& owner) const {
  const std::string id = name.substr(name.starts_with(kIdPrefix) ? kIdPrefix.size() : 0);
  if (const auto found = by_id_.find(id); found != by_id_.end()) return found->second;
  const std::string printable = Printable(name);
  std::optional<int64_t> newest;
  for (const auto& [number, job] : std::views::reverse(jobs_)) {
    if (job.view().spec().name() != printable) continue;
    if (owner.empty() || job.view().owner() == owner) return number;
    newest = newest.value_or(number);
  }
  if (newest) return *newest;
  return Error(StatusCode::kNotFound,
               "no job has the id or name \"{}\"; `halfstep list` shows them", name);
}

StatusOr<const v1::Job*> JobTable::Get(const std::string& name, const std::string& owner) const {
  HS_ASSIGN_OR_RETURN(const int64_t number, NumberOf(name, owner));
  return &jobs_.at(number).view();
}

StatusOr<Job*> JobTable::Find(const std::string& name, const Caller& caller) {
  HS_ASSIGN_OR_RETURN(const int64_t number, NumberOf(name, caller.owner));
  Job& job = jobs_.at(number);
  const std::string& owner = job.view().owner();
  if (caller.MayChange(owner)) return &job;
  return Error(StatusCode::kPermissionDenied, "{} {}, and {} may change only their own jobs",
               job.view().id(), owner.empty() ? "has no owner" : "belongs to " + owner,
               caller.name);
}

Job* JobTable::FindById(const std::string& id) {
  const auto number = by_id_.find(id);
  return number == by_id_.end() ? nullptr : &jobs_.at(number->second);
}

Status JobTable::CheckUnambiguous(const std::string& name, const Caller& caller,
                                  bool live_only) const {
  HS_ASSIGN_OR_RETURN(const int64_t chosen, NumberOf(name, caller.owner));
  const std::string& id = jobs_.at(chosen).view().id();
  if (name == ById(id)) return OkStatus();
  const std::string printable = Printable(name);
  for (const auto& [number, other] : jobs_) {
    if (number == chosen || other.view().spec().name() != printable ||
        (live_only && other.ended()) || !caller.MayChange(other.view().owner()))
      continue;
    return Invalid("\"{0}\" could mean {1} or {2}; say which, as {3} or {4}", name, id,
                   other.view().id(), ById(id), ById(other.view().id()));
  }
  return OkStatus();
}

Status JobTable::CheckRoom() const {
  if (live_.size() < kMaxLiveJobs) return OkStatus();
  return Error(StatusCode::kResourceExhausted,
               "{} jobs are queued, running or paused, which is the limit", kMaxLiveJobs);
}

std::vector<Job*> JobTable::Queue() {
  std::vector<Job*> jobs;
  jobs.reserve(live_.size());
  for (const int64_t number : live_) jobs.push_back(&jobs_.at(number));
  return jobs;
}

std::vector<const Job*> JobTable::Queue() const {
  const std::vector<Job*> jobs = const_cast<JobTable*>(this)->Queue();
  return {jobs.begin(), jobs.end()};
}

std::vector<const v1::Job*> JobTable::LiveJobs() const {
  std::vector<const v1::Job*> jobs;
  jobs.reserve(live_.size());
  for (const Job* job : Queue()) jobs.push_back(&job->view());
  return jobs;
}

std::vector<const v1::Job*> JobTable::AllJobs() const {
  std::vector<const v1::Job*> jobs;
  jobs.reserve(jobs_.size());
  for (const auto& [number, job] : jobs_) jobs.push_back(&job.view());
  return jobs;
}

std::map<WorkerId, std::string> JobTable::Employers() const {
  std::map<WorkerId, std::string> employers;
  for (const auto& [number, job] : jobs_) {
    for (const Member& member : job.parts().members()) employers[member.id] = job.view().id();
  }
  return employers;
}

StatusOr<v1::ListJobsResponse> JobTable::List(const v1::ListJobsRequest& request) const {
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
    const v1::Job& view = job->second.view();
    if ((request.has_owner() && view.owner() != request.owner()) ||
        (!request.states().empty() && std::ranges::count(request.states(), view.state()) == 0))
      continue;
    if (response.jobs_size() == size || bytes > kMaxPageBytes) {
      response.set_next_page_token(std::to_string(job->first));
      break;
    }
    bytes += (*response.add_jobs() = view).ByteSizeLong();
  }
  return response;
}

Job* JobTable::Restore(const store::v1::JobRecord& record,
                       const worker::v1::ProgressRecord& progress_record) {
  const int64_t number = last_number_ = record.number();
  if (record.deleted()) return nullptr;
  by_id_[record.job().id()] = number;
  by_folder_[record.job().folder()] = number;
  if (!record.idempotency_key().empty())
    by_key_[{record.job().owner(), record.idempotency_key()}] = number;
  Job& job = jobs_.try_emplace(number, record, progress_record, sandbox_).first->second;
  UpdateQueue(job);
  return &job;
}

StatusOr<std::string> JobTable::ChooseFolder(const std::string& wanted, const v1::Job& job) const {
  const Path home = HomeOf(job.owner());
  const std::string time = absl::FormatTime(
      "%Y%m%d-%H%M%S", absl::FromUnixSeconds(job.submit_time().seconds()), absl::UTCTimeZone());
  if (wanted.empty()) return home / fmt::format("jobs/{}-{}{}", job.id(), time, tag_);
  HS_ASSIGN_OR_RETURN(std::string folder, CleanFolder(wanted));
  if (home.empty() || IsWithin(folder, home)) return folder;
  return Error(StatusCode::kPermissionDenied, "folder is {}, but {} may write only under {}/",
               folder, job.owner(), home.string());
}

StatusOr<Job*> JobTable::Submit(const v1::SubmitJobRequest& request, const Context& context,
                                bool& is_new) {
  const std::string& key = request.idempotency_key();
  if (key.size() > kMaxKeyBytes) return Invalid("idempotency_key is over {} bytes", kMaxKeyBytes);
  store::v1::JobRecord record;
  v1::Job& view = *record.mutable_job();
  HS_ASSIGN_OR_RETURN(*view.mutable_spec(), ResolveSpec(request.spec()));
  view.set_owner(context.caller.owner);
  view.set_has_own_workers(request.has_own_workers() || view.spec().has_script());
  record.set_idempotency_key(key);
  // Through JSON, because protobuf's bytes differ with the order of a map.
  Json described = ToJson(request);
  // A key that an earlier release stored is still to match its request.
  if (!request.has_own_workers()) described.erase("has_own_workers");
  record.set_request_checksum(ChecksumOf(Dump(described)));
  const auto earlier = by_key_.find({view.owner(), key});
  is_new = earlier == by_key_.end();
  if (!is_new) {
    Job& job = jobs_.at(earlier->second);
    if (job.record().request_checksum() == record.request_checksum()) return &job;
    return Error(
        StatusCode::kAlreadyExists,
        "the idempotency key \"{}\" was used for {}, which is a different job; choose another key",
        key, job.view().id());
  }
  HS_RETURN_IF_ERROR(CheckRoom());
  HS_RETURN_IF_ERROR(limits_.Check(view.owner(), view.spec(), view.has_own_workers()));

  record.set_number(last_number_ + 1);
  view.set_id(fmt::format("job-{}", record.number()));
  *view.mutable_submit_time() = ToTimestamp(context.now);
  HS_ASSIGN_OR_RETURN(*view.mutable_folder(), ChooseFolder(request.folder(), view));
  record.set_has_new_folder(request.folder().empty());
  if (const auto owner = by_folder_.find(view.folder()); owner != by_folder_.end()) {
    return Error(StatusCode::kAlreadyExists, "the folder {} belongs to {}", view.folder(),
                 jobs_.at(owner->second).view().id());
  }
  return Restore(record, {});
}

bool JobTable::UpdateQueue(const Job& job) {
  if (job.ended()) return live_.erase(job.record().number()) > 0;
  live_.insert(job.record().number());
  return false;
}

store::v1::JobRecord JobTable::Remove(const Job& job) {
  store::v1::JobRecord tombstone;
  tombstone.set_number(job.record().number());
  tombstone.mutable_job()->set_id(job.view().id());
  tombstone.set_deleted(true);
  by_id_.erase(job.view().id());
  by_key_.erase({job.view().owner(), job.record().idempotency_key()});
  by_folder_.erase(job.view().folder());
  jobs_.erase(tombstone.number());
  return tombstone;
}

}  // namespace halfstep::coordinator
