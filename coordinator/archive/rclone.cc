#include "coordinator/archive/rclone.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_split.h>
#include <absl/time/clock.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>

#include "common/process/process.h"
#include "common/spec/remotes.h"
#include "common/text.h"

namespace halfstep::coordinator {
namespace {

constexpr int64_t kMaxOutputBytes = 16 << 20;

// rclone's exit statuses, and that of `nice` for a program that it cannot find.
constexpr int kFolderNotFound = 3;
constexpr int kFileNotFound = 4;
constexpr int kNotInstalled = 127;

Status FailureOf(int wait_status, const Path& log) {
  const int code = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : -1;
  if (code == kNotInstalled)
    return Invalid("rclone is not installed; `apt-get install rclone` has it, as does rclone.org");
  const std::string text = ReadFile(log, kMaxOutputBytes).value_or("");
  const std::vector<std::string> lines = absl::StrSplit(text, '\n', absl::SkipWhitespace());
  // The last message may go on over indented lines.
  std::string said;
  for (const std::string& line : lines) {
    if (std::isdigit(static_cast<unsigned char>(line.front())) != 0) said.clear();
    said.append(said.empty() ? "" : " ").append(line);
  }
  return Error(code == kFolderNotFound || code == kFileNotFound ? StatusCode::kNotFound
                                                                : StatusCode::kUnavailable,
               "rclone {}: {}", EndingText(wait_status), said);
}

}  // namespace

StatusOr<std::string> Rclone::Run(std::vector<std::string> arguments,
                                  absl::Duration patience) const {
  static std::atomic<int64_t> calls = 0;
  const Path output = scratch_ / fmt::format("{}.out", ++calls);
  const Path log = Path(output).replace_extension(".log");
  HS_RETURN_IF_ERROR(MakeFolders(scratch_));
  const absl::Cleanup remove = [&] {
    RemoveTree(output).IgnoreError();
    RemoveTree(log).IgnoreError();
  };
  // The caller tries again, and can say meanwhile what is wrong.
  arguments.insert(arguments.begin(),
                   {"rclone", "--retries=1", "--low-level-retries=2", "--contimeout=10s",
                    "--timeout=60s", "--ask-password=false", "--log-file=" + log.string()});
  HS_ASSIGN_OR_RETURN(Process process,
                      Process::Start("/usr/bin/nice", arguments, output, {.is_foreign = true}));
  const absl::Time start = absl::Now();
  for (int polls = 1; !process.Poll(); ++polls) {
    absl::SleepFor(absl::Milliseconds(10));
    if (polls % 20 != 0) continue;
    const bool is_late = absl::Now() - start > patience;
    if (!is_late && is_wanted_()) continue;
    process.Signal(SIGKILL);
    return is_late ? Error(StatusCode::kUnavailable, "the store gave no answer in {}",
                           absl::FormatDuration(patience))
                   : absl::CancelledError("the transfer was stopped");
  }
  if (const int ended = process.Wait(); ended != 0) return FailureOf(ended, log);
  return ReadFile(output, kMaxOutputBytes);
}

StatusOr<std::vector<std::string>> Rclone::List(const std::string& folder,
                                                absl::Duration patience) const {
  const StatusOr<std::string> text = Run({"lsf", "--", folder}, patience);
  if (!absl::IsNotFound(text.status())) HS_RETURN_IF_ERROR(text.status());
  return absl::StrSplit(text.value_or(""), '\n', absl::SkipEmpty());
}

Status Rclone::CheckRemotes(const std::vector<std::string>& paths) const {
  HS_ASSIGN_OR_RETURN(const std::string known, Run({"listremotes"}, absl::Seconds(30)));
  for (const std::string& path : paths) {
    const std::string name = path.substr(0, path.find_first_of(":,"));
    // Remotes from variables are listed in lower case.
    if (HasRemoteName(path) &&
        Lowercase("\n" + known).find(Lowercase("\n" + name + ":")) == std::string::npos)
      return Invalid(
          "rclone has no remote named \"{}\"; `rclone listremotes` shows those that it has", name);
  }
  return OkStatus();
}

std::string JoinRemote(const std::string& root, const std::string& relative) {
  if (relative == ".") return root;
  return root + (root.ends_with(':') || root.ends_with('/') ? "" : "/") + relative;
}

}  // namespace halfstep::coordinator
