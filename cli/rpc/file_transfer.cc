#include "cli/rpc/file_transfer.h"

#include <absl/time/clock.h>
#include <unistd.h>

#include <algorithm>

#include "cli/render/display.h"
#include "common/spec/inputs.h"
#include "common/storage/model_files.h"
#include "common/text.h"

namespace halfstep::cli {
namespace {

// On a terminal, one line that is redrawn. Elsewhere, a line now and then.
class ProgressLine {
 public:
  explicit ProgressLine(int64_t total) : total_(static_cast<double>(total)) {}
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() {
    if (terminal_) std::fputs("\r\x1b[K", stderr);
  }

  void Show(const Path& file, int64_t done) {
    if (absl::Now() - shown_ < (terminal_ ? absl::Milliseconds(100) : absl::Seconds(5))) return;
    shown_ = absl::Now();
    const auto bytes = static_cast<double>(done);
    const std::string text = fmt::format(
        "{:3.0f}%  {} of {}  {}", 100 * bytes / std::max(total_, 1.0), FormatBytes(bytes),
        FormatBytes(total_), Abridge(Printable(file.filename().string()), 40));
    std::fputs((terminal_ ? "\r" + text + "\x1b[K" : text + "\n").c_str(), stderr);
  }

 private:
  const double total_;
  const bool terminal_ = isatty(STDERR_FILENO) != 0;
  absl::Time shown_ = absl::Now();
};

}  // namespace

bool NamesVolume(const std::string& path) { return Lowercase(path).starts_with(kVolumePrefix); }

std::string PathOnVolume(const std::string& path) {
  const std::string rest = NamesVolume(path) ? path.substr(kVolumePrefix.size()) : path;
  return rest.substr(std::min(rest.find_first_not_of('/'), rest.size()));
}

Path LastName(const Path& path) { return (path / "").lexically_normal().parent_path().filename(); }

StatusOr<Json> TransferFiles(RemoteVolume& volume, const std::vector<FileTransfer>& items,
                             bool upload) {
  int64_t total = 0;
  for (const FileTransfer& item : items) total += item.remote.size_bytes();
  ProgressLine line(total);
  int64_t done = 0;
  int64_t moved = 0;
  for (const FileTransfer& item : items) {
    const auto progress = [&](int64_t bytes) { line.Show(item.local, done + bytes); };
    HS_ASSIGN_OR_RETURN(const int64_t bytes,
                        upload
                            ? volume.Upload(item.local, item.remote.path(), progress)
                            : volume.Download(item.remote, item.local, item.sets_aside, progress));
    moved += bytes;
    done += item.remote.size_bytes();
  }
  return Json{{"files", items.size()}, {"bytes", total}, {"transferred_bytes", moved}};
}

Status DownloadModel(Connection& connection, const Path& from, const std::string& to) {
  RemoteVolume volume(connection);
  const std::string model = from.lexically_normal();
  HS_ASSIGN_OR_RETURN(const std::vector<v1::FileInfo> files,
                      volume.List(model, /*recursive=*/false));
  std::vector<FileTransfer> items;
  std::vector<std::string> names;
  for (const v1::FileInfo& file : files) {
    if (file.is_folder()) continue;
    names.push_back(Path(file.path()).filename());
    const Path local = Path(to) / names.back();
    items.push_back({file, local, /*sets_aside=*/!IsHalfstepsWeights(local)});
  }
  const auto config = [&] { return ReadFile(Path(to) / kConfigFile, 1 << 20).value_or(""); };
  const std::string earlier_config = config();
  HS_RETURN_IF_ERROR(TransferFiles(volume, items, /*upload=*/false).status());
  const bool same_model = earlier_config.empty() || earlier_config == config();
  return same_model ? OkStatus() : SetAsideOtherModelsFiles(to, names);
}

}  // namespace halfstep::cli
