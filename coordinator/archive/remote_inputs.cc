#include "coordinator/archive/remote_inputs.h"

namespace halfstep::coordinator {
namespace {

Status Fetch(const Rclone& rclone, const RemoteInput& input) {
  const Path partial = input.copy.parent_path().string() + ".partial";
  const Path target = partial / input.copy.filename();
  const Status copied =
      input.pattern.empty()
          ? rclone.Transfer({"copyto", "--", input.source, target}).status()
          : rclone.Transfer({"copy", "--include=/" + input.pattern, "--", input.source, target})
                .status();
  std::error_code error;
  if (absl::IsNotFound(copied) || (copied.ok() && !std::filesystem::exists(target, error)))
    return Invalid("there is nothing at {}{}", input.source, input.pattern);
  HS_RETURN_IF_ERROR(
      Annotate(copied, fmt::format("cannot read {}{}", input.source, input.pattern)));
  HS_RETURN_IF_ERROR(SyncTree(partial));
  return MoveIntoPlace(partial, input.copy.parent_path());
}

}  // namespace

Status FetchInputs(const Rclone& rclone, std::span<const RemoteInput> inputs,
                   std::span<const std::string> remotes) {
  for (const RemoteInput& input : inputs) {
    if (std::error_code error; std::filesystem::exists(input.copy, error)) continue;
    if (!IsOnRemotes(input.source + input.pattern, remotes))
      return Invalid("{} is on no remote that --data-remote lists", input.source);
    HS_RETURN_IF_ERROR(Fetch(rclone, input));
  }
  return OkStatus();
}

}  // namespace halfstep::coordinator
