#include "common/spec/remotes.h"

#include <absl/strings/ascii.h>

#include <algorithm>

#include "common/checksum.h"
#include "common/spec/inputs.h"
#include "common/text.h"

namespace halfstep {

bool HasRemoteName(std::string_view path) {
  const size_t colon = path.find(':');
  const auto is_allowed = [](char letter) {
    return absl::ascii_isalnum(letter) || letter == '_' || letter == '-' || letter == '.';
  };
  return colon != std::string_view::npos && absl::ascii_isalpha(path.front()) &&
         std::ranges::all_of(path.substr(0, colon), is_allowed) &&
         !path.substr(colon).starts_with("://") && !path.starts_with(kVolumePrefix);
}

bool IsOnRemotes(std::string_view path, std::span<const std::string> remotes) {
  return std::ranges::any_of(remotes, [&](const std::string& remote) {
    if (!path.starts_with(remote) || HasControlCharacter(path)) return false;
    const std::string_view rest = path.substr(remote.size());
    // After a bare name, a slash would start at the root of the remote's file system.
    const bool is_below = remote.ends_with(':')
                              ? !rest.starts_with('/')
                              : remote.ends_with('/') || rest.empty() || rest.starts_with('/');
    return is_below && std::ranges::count(Path(rest), "..") == 0;
  });
}

std::vector<RemoteInput> LocalizeInputs(v1::JobSpec& spec, std::span<const std::string> remotes,
                                        const Path& folder) {
  std::vector<RemoteInput> inputs;
  if (remotes.empty()) return inputs;
  ForEachPath(spec, [&](const std::string& /*key*/, std::string& path) {
    if (!IsOnRemotes(path, remotes)) return;
    RemoteInput& input = inputs.emplace_back(RemoteInput{.source = path});
    if (const size_t wildcard = path.find_first_of("*?["); wildcard != std::string::npos) {
      const size_t start = path.find_last_of(":/", wildcard) + 1;
      input = {path.substr(0, start), path.substr(start)};
    }
    // A file keeps its name, whose ending says how it is read.
    const std::string name = input.source.substr(input.source.find_last_of(":/") + 1);
    input.copy = folder / ChecksumOf(path) / (name.empty() || name == "." ? "files" : name);
    path = input.pattern.empty() ? input.copy : input.copy / input.pattern;
  });
  return inputs;
}

}  // namespace halfstep
