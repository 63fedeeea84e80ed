#include "cli/local/run_folders.h"

#include <algorithm>
#include <map>

#include "common/report/run_report.h"
#include "common/text.h"

namespace halfstep::cli {
namespace {

bool HasHistory(const Path& folder) {
  std::error_code error;
  return std::filesystem::is_regular_file(JobFolder{folder}.history(), error);
}

class FolderSite final : public coordinator::Site {
 public:
  FolderSite(std::map<std::string, JobFolder> folders, coordinator::DigestCache& digests)
      : folders_(std::move(folders)), digests_(digests) {}

  bool is_cluster() const override { return false; }
  JobFolder FolderOf(const v1::Job& job) const override { return folders_.at(job.id()); }
  std::string ResumeCommand(const v1::Job& /*job*/) const override { return RunReport::kRunAgain; }

  std::shared_ptr<const coordinator::Overview> Look() override {
    auto overview = std::make_shared<coordinator::Overview>();
    for (const auto& [id, folder] : folders_)
      overview->jobs.push_back(std::make_shared<const v1::Job>(Read(id, folder)));
    std::ranges::stable_sort(overview->jobs, {},
                             [](const auto& job) { return job->submit_time().seconds(); });
    return overview;
  }

  Status Order(const coordinator::Caller& /*caller*/, const std::string& /*job_id*/,
               coordinator::PageCommand /*command*/) override {
    return absl::FailedPreconditionError("`halfstep view` only reads");
  }

 private:
  // The spec is that of the newest checkpoint.
  v1::Job Read(const std::string& id, const JobFolder& folder) {
    v1::Job job = digests_.Get(folder.history(), RunReport::kRunAgain)->AsJob();
    job.set_id(id);
    job.set_folder(Printable(folder.root.string()));
    for (const std::string& name :
         ListFolder(folder.checkpoints()).value_or(std::vector<std::string>())) {
      if (const std::optional<int64_t> step = JobFolder::StepOf(name)) job.add_checkpoints(*step);
    }
    std::ranges::sort(*job.mutable_checkpoints());
    if (job.checkpoints().empty()) return job;
    const auto newest = ReadManifest(folder.checkpoint(*job.checkpoints().rbegin()));
    if (newest.ok()) *job.mutable_spec() = newest->spec();
    return job;
  }

  const std::map<std::string, JobFolder> folders_;  // By the id that the page shows.
  coordinator::DigestCache& digests_;
};

StatusOr<std::vector<Path>> FindRuns(const std::string& given) {
  const StatusOr<Path> folder = RealPath(given);
  if (!folder.ok()) return Invalid("{}", Message(folder.status()));
  if (HasHistory(*folder)) return std::vector{*folder};
  std::vector<Path> found;
  for (const std::string& name : ListFolder(*folder).value_or(std::vector<std::string>())) {
    if (HasHistory(*folder / name)) found.push_back(*folder / name);
  }
  if (found.empty())
    return Invalid("{} is no run folder, and has none in it: there is no history.jsonl", given);
  return found;
}

}  // namespace

StatusOr<std::unique_ptr<coordinator::Site>> OpenRunFolders(const std::vector<std::string>& folders,
                                                            coordinator::DigestCache& digests) {
  std::map<std::string, JobFolder> by_id;
  for (const std::string& given : folders) {
    HS_ASSIGN_OR_RETURN(const std::vector<Path> runs, FindRuns(given));
    for (const Path& run : runs) {
      const std::string name = Printable(run.filename().string());
      std::string id = name;
      for (int number = 2; by_id.contains(id) && by_id.at(id).root != run; ++number)
        id = fmt::format("{}-{}", name, number);
      by_id.emplace(id, JobFolder{run});
    }
  }
  if (by_id.size() > coordinator::DigestCache::kMaxDigests)
    return Invalid("there are {} run folders, but the page takes up to {}; name fewer",
                   by_id.size(), coordinator::DigestCache::kMaxDigests);
  return std::make_unique<FolderSite>(std::move(by_id), digests);
}

}  // namespace halfstep::cli
