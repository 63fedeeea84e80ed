#include "cli/rpc/upload_advice.h"

#include <absl/strings/str_replace.h>
#include <fmt/format.h>

#include "cli/rpc/file_transfer.h"
#include "common/sandbox.h"
#include "common/spec/inputs.h"
#include "common/text.h"

namespace halfstep::cli {
namespace {

bool MatchesLocalFile(const Path& start, const std::string& pattern) {
  const StatusOr<std::vector<Path>> paths = Sandbox{start}.Expand(pattern);
  std::error_code error;
  return paths.ok() && std::filesystem::exists(paths->front(), error);
}

// `home` is the folder that the user may upload to, or empty for any.
std::string HowToUpload(const Path& start, const std::string& pattern, const Path& home) {
  const Path path = Path(pattern).lexically_normal();
  const bool keeps_path =
      path.is_relative() && *path.begin() != ".." && (home.empty() || IsWithin(path, home));
  std::error_code error;
  // Of a glob, the shell expands the last name. Above that, the whole folder goes.
  Path whole = path;
  while (!whole.empty() && !std::filesystem::exists(start / whole, error))
    whole = whole.parent_path();
  const Path to = keeps_path ? whole : home / "data" / LastName(whole);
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

Status CheckDataIsOnVolume(Connection& connection, const Path& job_file, const v1::JobSpec& spec) {
  constexpr size_t kMaxCommands = 10;
  std::vector<std::string> commands;
  for (const std::string& pattern : DataPaths(spec)) {
    const Path start =
        MatchesLocalFile(job_file.parent_path(), pattern) ? job_file.parent_path() : Path();
    if (commands.size() == kMaxCommands || !MatchesLocalFile(start, pattern)) continue;
    // If the coordinator cannot be asked, the submission that follows says why.
    const StatusOr<v1::FindDataResponse> data = RemoteVolume(connection).FindData(pattern);
    if (data.ok() && !data->found()) commands.push_back(HowToUpload(start, pattern, data->home()));
  }
  if (commands.empty()) return OkStatus();
  return Invalid("the job's data is on this machine, but not on the cluster's volume; run {}",
                 fmt::join(commands, ", and "));
}

}  // namespace halfstep::cli
