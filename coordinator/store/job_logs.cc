#include "coordinator/store/job_logs.h"

namespace halfstep::coordinator {
namespace {

constexpr int64_t kLogFileBytes = 1 << 20;
constexpr int kMaxQueuedLines = 10'000;

}  // namespace

Status JobLogs::Write(const std::string& job_id, const std::string& line) const {
  HS_RETURN_IF_ERROR(MakeFolders(folder_));
  HS_ASSIGN_OR_RETURN(File file, File::OpenToAppend(FileOf(job_id, /*older=*/false)));
  HS_RETURN_IF_ERROR(file.Write(line + "\n"));
  HS_ASSIGN_OR_RETURN(const int64_t size, file.Size());
  return size < kLogFileBytes ? OkStatus()
                              : ReplaceFile(file.path(), FileOf(job_id, /*older=*/true));
}

void JobLogs::Append(const std::string& job_id, std::string line) {
  if (queued_ >= kMaxQueuedLines) return;
  ++queued_;
  disk_.Post([this, job_id, line = std::move(line)] {
    Write(job_id, line).IgnoreError();
    --queued_;
  });
}

std::string JobLogs::Read(const std::string& job_id) {
  return disk_.Call([&] {
    std::string text;
    for (const bool older : {true, false})
      text += ReadFile(FileOf(job_id, older), 2 * kLogFileBytes).value_or("");
    return text;
  });
}

void JobLogs::Remove(const std::string& job_id) {
  disk_.Post([this, job_id] {
    for (const bool older : {true, false}) RemoveTree(FileOf(job_id, older)).IgnoreError();
  });
}

}  // namespace halfstep::coordinator
