#include "cli/local/script_command.h"

namespace halfstep::cli {

Status CheckScript(const Path& job, const std::vector<std::string>& arguments) {
  if (!IsScript(job)) {
    if (arguments.empty()) return OkStatus();
    return Invalid("the argument {} was not expected, since {} is no Python script; see --help",
                   arguments.front(), job.string());
  }
  const Status opened = File::OpenToRead(job).status();
  return opened.ok() ? opened : Invalid("{}", Message(opened));
}

}  // namespace halfstep::cli
