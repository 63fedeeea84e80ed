// The commands that move files between this machine and the volume.

#include <absl/strings/str_replace.h>
#include <absl/time/clock.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <map>

#include "cli/commands.h"
#include "cli/display.h"
#include "cli/remote_volume.h"
#include "common/sandbox.h"
#include "common/spec/json.h"
#include "common/spec/spec.h"
#include "common/storage/model_files.h"
#include "common/text.h"

namespace halfstep::cli {
namespace {

namespace fs = std::filesystem;

bool IsRemote(const std::string& path) { return Lowercase(path).starts_with(kVolumePrefix); }

std::string OnVolume(const std::string& path) {
  const std::string rest = IsRemote(path) ? path.substr(kVolumePrefix.size()) : path;
  return rest.substr(std::min(rest.find_first_not_of('/'), rest.size()));
}

// Also of "a/b/" and of ".".
Path LastName(const Path& path) { return (path / "").lexically_normal().parent_path().filename(); }

// One file, with the path that it has on the volume and the one on this machine.
struct Item {
  v1::FileInfo remote;
  Path local;
  bool sets_aside = false;  // As for RemoteVolume::Download.
};

// A folder that is named as the destination of another becomes its copy, so that the same command
// can be given again.
Path Target(const std::string& destination, bool is_folder, const Path& name, bool source_is_folder,
            size_t sources) {
  const Path last = Path(destination).filename();
  const bool into = last.empty() || last == "." || last == ".." || sources > 1 ||
                    (is_folder && !source_is_folder);
  return into ? Path(destination) / name : Path(destination);
}

Status Gather(const Path& local, const Path& remote, int depth, std::vector<Item>& items,
              int64_t& hidden) {
  constexpr int kMaxDepth = 32;
  std::error_code error;
  if (fs::is_regular_file(local, error)) {
    Item& item = items.emplace_back(Item{.local = local});
    if (!IsUtf8(remote.string())) return Invalid("the name {} is not UTF-8", local.string());
    item.remote.set_path(remote.lexically_normal());
    item.remote.set_size_bytes(static_cast<int64_t>(fs::file_size(local, error)));
    return OkStatus();
  }
  if (!fs::is_directory(local, error))
    return Invalid("{} {}", local.string(),
                   fs::exists(local, error) ? "is neither a file nor a folder" : "does not exist");
  if (depth == kMaxDepth)
    return Invalid("{} is over {} folders deep; does a link lead in a circle?", local.string(),
                   kMaxDepth);
  HS_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(local));
  for (const std::string& name : names) {
    hidden += name.starts_with('.') ? 1 : 0;
    if (!name.starts_with('.'))
      HS_RETURN_IF_ERROR(Gather(local / name, remote / name, depth + 1, items, hidden));
  }
  return OkStatus();
}

StatusOr<std::vector<Item>> PlanUpload(RemoteVolume& volume, std::span<const std::string> sources,
                                       const std::string& to) {
  HS_ASSIGN_OR_RETURN(const std::optional<v1::FileInfo> there, volume.Stat(to));
  std::vector<Item> items;
  int64_t hidden = 0;
  for (const std::string& source : sources) {
    std::error_code error;
    const Path target =
        Target(to, there && there->is_folder(), LastName(fs::absolute(source, error)),
               fs::is_directory(source, error), sources.size());
    HS_RETURN_IF_ERROR(Gather(source, target, 0, items, hidden));
  }
  if (hidden > 0) Remark(fmt::format("left out {}", Count(hidden, "hidden name")));
  return items;
}

StatusOr<std::vector<Item>> PlanDownload(RemoteVolume& volume, std::span<const std::string> sources,
                                         const std::string& to) {
  std::vector<Item> items;
  for (const std::string& source : sources) {
    const std::string from = OnVolume(source);
    HS_ASSIGN_OR_RETURN(const std::vector<v1::FileInfo> files,
                        volume.List(from, /*recursive=*/true));
    const bool one_file = files.size() == 1 && files[0].path() == from;
    std::error_code error;
    const Path target =
        Target(to, fs::is_directory(to, error), LastName(from), !one_file, sources.size());
    for (const v1::FileInfo& file : files) {
      const Path below =
          Path(file.path()).lexically_relative((Path(from) / ".").lexically_normal());
      if (!one_file && (below.empty() || std::ranges::count(below, "..") > 0))
        return Error(StatusCode::kInternal, "the coordinator listed {}, which is not in {}",
                     file.path(), from);
      if (!file.is_folder()) items.push_back({file, one_file ? target : target / below});
    }
  }
  return items;
}

Status CheckDistinct(const std::vector<Item>& items, bool up) {
  std::map<Path, Path> sources;  // By destination.
  for (const Item& item : items) {
    const Path local = item.local.lexically_normal();
    const Path remote = item.remote.path();
    const Path& from = up ? local : remote;
    const auto entry = sources.try_emplace(up ? remote : local, from).first;
    if (entry->second == from) continue;
    return Invalid("both {} and {} would become {}; copy them to different folders",
                   entry->second.string(), from.string(), entry->first.string());
  }
  return OkStatus();
}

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

StatusOr<Json> Move(RemoteVolume& volume, const std::vector<Item>& items, bool up) {
  int64_t total = 0;
  for (const Item& item : items) total += item.remote.size_bytes();
  ProgressLine line(total);
  int64_t done = 0;
  int64_t moved = 0;
  for (const Item& item : items) {
    const auto progress = [&](int64_t bytes) { line.Show(item.local, done + bytes); };
    HS_ASSIGN_OR_RETURN(const int64_t bytes,
                        up ? volume.Upload(item.local, item.remote.path(), progress)
                           : volume.Download(item.remote, item.local, item.sets_aside, progress));
    moved += bytes;
    done += item.remote.size_bytes();
  }
  return Json{{"files", items.size()}, {"bytes", total}, {"transferred_bytes", moved}};
}

bool Matches(const Path& start, const std::string& pattern) {
  const StatusOr<std::vector<Path>> paths = Sandbox{start}.Expand(pattern);
  std::error_code error;
  return paths.ok() && fs::exists(paths->front(), error);
}

std::string HowToUpload(const Path& start, const std::string& pattern) {
  const Path path = Path(pattern).lexically_normal();
  const bool keeps_path = path.is_relative() && *path.begin() != "..";
  std::error_code error;
  // Of a glob, the shell expands the last name. Above that, the whole folder goes.
  Path whole = path;
  while (!whole.empty() && !fs::exists(start / whole, error)) whole = whole.parent_path();
  const Path to = keeps_path ? whole : "data" / LastName(whole);
  const std::string name = path.filename();
  const bool by_shell =
      whole == path.parent_path() &&
      ShellWord(absl::StrReplaceAll(name, {{"*", "x"}, {"?", "x"}})).front() != '\'';
  const std::string from =
      (start / whole).empty() ? "." : (whole.empty() ? start : start / whole).string();
  std::string text = fmt::format("`halfstep cp {}{} {}`", ShellWord(from),
                                 by_shell        ? "/" + name
                                 : whole.empty() ? "/*"
                                                 : "",
                                 ShellWord(fmt::format("{}{}{}", kVolumePrefix, to.string(),
                                                       by_shell && !to.empty() ? "/" : "")));
  if (keeps_path) return text;
  return fmt::format("{} and write {} for {}", text,
                     (whole == path ? to : to / path.lexically_relative(whole)).string(), pattern);
}

}  // namespace

Status Copy(Connection& connection, const Arguments& arguments) {
  const std::span sources = std::span(arguments.paths).first(arguments.paths.size() - 1);
  const std::string& destination = arguments.paths.back();
  const bool up = IsRemote(destination);
  if (sources.empty() || destination.empty() || std::ranges::count(sources, up, IsRemote) > 0)
    return Invalid(
        "one side must be on the volume, as in `cp corpus volume:data/corpus` or `cp "
        "volume:data/a.txt .`");
  RemoteVolume volume(connection);
  HS_ASSIGN_OR_RETURN(const std::vector<Item> items,
                      up ? PlanUpload(volume, sources, OnVolume(destination))
                         : PlanDownload(volume, sources, destination));
  HS_RETURN_IF_ERROR(CheckDistinct(items, up));
  HS_ASSIGN_OR_RETURN(const Json sums, Move(volume, items, up));
  Print((arguments.json ? Dump(sums)
                        : Printable(fmt::format("{} in {}: {}, of which {} had to be sent",
                                                Count(std::ssize(items), "file"), destination,
                                                FormatBytes(sums["bytes"]),
                                                FormatBytes(sums["transferred_bytes"])))) +
        "\n");
  return OkStatus();
}

Status DownloadModel(Connection& connection, const v1::Job& job, const std::string& to) {
  RemoteVolume volume(connection);
  const std::string model = (Path(job.folder()) / "model").lexically_normal();
  HS_ASSIGN_OR_RETURN(const std::vector<v1::FileInfo> files,
                      volume.List(model, /*recursive=*/false));
  std::vector<Item> items;
  std::vector<std::string> names;
  for (const v1::FileInfo& file : files) {
    if (file.is_folder()) continue;
    names.push_back(Path(file.path()).filename());
    const Path local = Path(to) / names.back();
    items.push_back({file, local, /*sets_aside=*/!IsHalfstepsWeights(local)});
  }
  const auto config = [&] { return ReadFile(Path(to) / kConfigFile, 1 << 20).value_or(""); };
  const std::string earlier_config = config();
  HS_RETURN_IF_ERROR(Move(volume, items, /*up=*/false).status());
  const bool same_model = earlier_config.empty() || earlier_config == config();
  return same_model ? OkStatus() : SetAsideOtherModelsFiles(to, names);
}

Status ListVolume(Connection& connection, const Arguments& arguments) {
  HS_ASSIGN_OR_RETURN(
      const std::vector<v1::FileInfo> files,
      RemoteVolume(connection)
          .List(arguments.paths.empty() ? "" : OnVolume(arguments.paths[0]), arguments.recursive));
  Json list = Json::array();
  std::vector<Row> rows = {{"SIZE", "PATH"}};
  for (const v1::FileInfo& file : files) {
    list.push_back(ToJson(file));
    rows.push_back(file.is_folder()
                       ? Row{"-", file.path() + "/"}
                       : Row{FormatBytes(static_cast<double>(file.size_bytes())), file.path()});
  }
  arguments.json ? PrintJson(list) : Print(Table(std::move(rows)));
  return OkStatus();
}

Status RemoveFromVolume(Connection& connection, const Arguments& arguments) {
  for (const std::string& path : arguments.paths)
    HS_RETURN_IF_ERROR(RemoteVolume(connection).Remove(OnVolume(path), arguments.recursive));
  if (arguments.json) PrintJson({{"removed", arguments.paths}});
  return OkStatus();
}

Status CheckDataIsOnVolume(Connection& connection, const Path& job_file, const v1::JobSpec& spec) {
  constexpr size_t kMaxCommands = 10;
  std::vector<std::string> commands;
  for (const std::string& pattern : DataPaths(spec)) {
    const Path start = Matches(job_file.parent_path(), pattern) ? job_file.parent_path() : Path();
    // If the coordinator cannot be asked, the submission that follows says why.
    if (commands.size() < kMaxCommands && Matches(start, pattern) &&
        !RemoteVolume(connection).HasData(pattern).value_or(true))
      commands.push_back(HowToUpload(start, pattern));
  }
  if (commands.empty()) return OkStatus();
  return Invalid("the job's data is on this machine, but not on the cluster's volume; run {}",
                 fmt::join(commands, ", and "));
}

}  // namespace halfstep::cli
