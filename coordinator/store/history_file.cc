#include "coordinator/store/history_file.h"

#include <algorithm>

#include "common/spec/json.h"

namespace halfstep::coordinator {
namespace {

struct WholeLines {
  int64_t count = 0;
  int64_t bytes = 0;
};

StatusOr<WholeLines> CountLines(const File& file) {
  HS_ASSIGN_OR_RETURN(const int64_t size, file.Size());
  WholeLines lines;
  std::string block;
  for (int64_t offset = 0; offset < size; offset += std::ssize(block)) {
    block.resize(std::min<int64_t>(1 << 20, size - offset));
    HS_RETURN_IF_ERROR(file.ReadAt(offset, std::as_writable_bytes(std::span(block))));
    lines.count += std::ranges::count(block, '\n');
    if (const size_t last = block.rfind('\n'); last != std::string::npos) {
      lines.bytes = offset + static_cast<int64_t>(last) + 1;
    }
  }
  return lines;
}

}  // namespace

StatusOr<HistoryFile> HistoryFile::Open(const Path& path, Store& store, const std::string& job_id,
                                        int64_t size) {
  HS_RETURN_IF_ERROR(MakeFolders(path.parent_path()));
  HS_ASSIGN_OR_RETURN(File file, File::OpenToAppend(path));
  HS_ASSIGN_OR_RETURN(const WholeLines lines, CountLines(file));
  HS_ASSIGN_OR_RETURN(const int64_t bytes, file.Size());
  if (lines.count > size || (size == 0 && bytes > 0)) {
    HS_RETURN_IF_ERROR(ReplaceFile(path, UnusedPath(path)));
    return Open(path, store, job_id, size);
  }
  HS_RETURN_IF_ERROR(file.Truncate(lines.bytes));
  HistoryFile history(std::move(file));
  constexpr int64_t kPage = 1000;
  for (int64_t done = lines.count; done < size; done += kPage) {
    HS_ASSIGN_OR_RETURN(const std::vector<v1::Event> events,
                        store.ReadEvents(job_id, done, std::min(kPage, size - done)));
    for (const v1::Event& event : events) HS_RETURN_IF_ERROR(history.Append(event));
  }
  return history;
}

Status HistoryFile::Append(const v1::Event& event) {
  return file_.Write(HistoryLine(event) + "\n");
}

}  // namespace halfstep::coordinator
