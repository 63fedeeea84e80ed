// `halfstep cp`.

#include <algorithm>
#include <map>
#include <span>

#include "cli/commands/commands.h"
#include "cli/commands/registry.h"
#include "cli/render/display.h"
#include "cli/rpc/file_transfer.h"
#include "common/text.h"

namespace halfstep::cli {
namespace {

struct CopyOptions {
  std::vector<std::string> paths;  // The sources, then the destination.
};

// A folder that is named as the destination of another becomes its copy, so that the same command
// can be given again.
Path CopyTarget(const std::string& destination, bool is_folder, const Path& name,
                bool source_is_folder, size_t sources) {
  const Path last = Path(destination).filename();
  const bool into = last.empty() || last == "." || last == ".." || sources > 1 ||
                    (is_folder && !source_is_folder);
  return into ? Path(destination) / name : Path(destination);
}

Status GatherUploads(const Path& local, const Path& remote, int depth,
                     std::vector<FileTransfer>& items, int64_t& hidden) {
  constexpr int kMaxDepth = 32;
  std::error_code error;
  if (std::filesystem::is_regular_file(local, error)) {
    FileTransfer& item = items.emplace_back(FileTransfer{.local = local});
    if (!IsUtf8(remote.string())) return Invalid("the name {} is not UTF-8", local.string());
    item.remote.set_path(remote.lexically_normal());
    item.remote.set_size_bytes(static_cast<int64_t>(std::filesystem::file_size(local, error)));
    return OkStatus();
  }
  if (!std::filesystem::is_directory(local, error))
    return Invalid("{} {}", local.string(),
                   std::filesystem::exists(local, error) ? "is neither a file nor a folder"
                                                         : "does not exist");
  if (depth == kMaxDepth)
    return Invalid("{} is over {} folders deep; does a link lead in a circle?", local.string(),
                   kMaxDepth);
  HS_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(local));
  for (const std::string& name : names) {
    hidden += name.starts_with('.') ? 1 : 0;
    if (!name.starts_with('.'))
      HS_RETURN_IF_ERROR(GatherUploads(local / name, remote / name, depth + 1, items, hidden));
  }
  return OkStatus();
}

StatusOr<std::vector<FileTransfer>> PlanUpload(RemoteVolume& volume,
                                               std::span<const std::string> sources,
                                               const std::string& to) {
  HS_ASSIGN_OR_RETURN(const std::optional<v1::FileInfo> there, volume.Stat(to));
  std::vector<FileTransfer> items;
  int64_t hidden = 0;
  for (const std::string& source : sources) {
    std::error_code error;
    const Path target = CopyTarget(to, there && there->is_folder(),
                                   LastName(std::filesystem::absolute(source, error)),
                                   std::filesystem::is_directory(source, error), sources.size());
    HS_RETURN_IF_ERROR(GatherUploads(source, target, 0, items, hidden));
  }
  if (hidden > 0) Remark(fmt::format("left out {}", Count(hidden, "hidden name")));
  return items;
}

StatusOr<std::vector<FileTransfer>> PlanDownload(RemoteVolume& volume,
                                                 std::span<const std::string> sources,
                                                 const std::string& to) {
  std::vector<FileTransfer> items;
  for (const std::string& source : sources) {
    const std::string from = PathOnVolume(source);
    HS_ASSIGN_OR_RETURN(const std::vector<v1::FileInfo> files,
                        volume.List(from, /*recursive=*/true));
    const bool one_file = files.size() == 1 && files[0].path() == from;
    std::error_code error;
    const Path target = CopyTarget(to, std::filesystem::is_directory(to, error), LastName(from),
                                   !one_file, sources.size());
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

Status CheckDistinct(const std::vector<FileTransfer>& items, bool upload) {
  std::map<Path, Path> sources;  // By destination.
  for (const FileTransfer& item : items) {
    const Path local = item.local.lexically_normal();
    const Path remote = item.remote.path();
    const Path& from = upload ? local : remote;
    const auto entry = sources.try_emplace(upload ? remote : local, from).first;
    if (entry->second == from) continue;
    return Invalid("both {} and {} would become {}; copy them to different folders",
                   entry->second.string(), from.string(), entry->first.string());
  }
  return OkStatus();
}

Status RunCopy(Connection& connection, const GlobalOptions& global, const CopyOptions& options) {
  const std::span sources = std::span(options.paths).first(options.paths.size() - 1);
  const std::string& destination = options.paths.back();
  const bool upload = NamesVolume(destination);
  if (sources.empty() || destination.empty() ||
      std::ranges::count(sources, upload, NamesVolume) > 0)
    return Invalid(
        "one side must be on the volume, as in `cp corpus volume:data/corpus` or `cp "
        "volume:data/a.txt .`");
  RemoteVolume volume(connection);
  HS_ASSIGN_OR_RETURN(const std::vector<FileTransfer> items,
                      upload ? PlanUpload(volume, sources, PathOnVolume(destination))
                             : PlanDownload(volume, sources, destination));
  HS_RETURN_IF_ERROR(CheckDistinct(items, upload));
  HS_ASSIGN_OR_RETURN(const Json sums, TransferFiles(volume, items, upload));
  Print((global.json ? Dump(sums)
                     : Printable(fmt::format("{} in {} ({}, of which {} had to be sent)",
                                             Count(std::ssize(items), "file"), destination,
                                             FormatBytes(sums["bytes"]),
                                             FormatBytes(sums["transferred_bytes"])))) +
        "\n");
  return OkStatus();
}

}  // namespace

void AddCopyCommand(CommandRegistry& registry) {
  const auto [command, options] = registry.AddRemote(
      "cp", "Copy files and folders to or from the volume; run it again to resume", &RunCopy);
  command.add_option("PATHS", options.paths, "SOURCE... DESTINATION, with volume:PATH on one side")
      ->required();
}

}  // namespace halfstep::cli
