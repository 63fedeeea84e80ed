#include "common/storage/hub_cache.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>

#include <cstdlib>

#include "common/remote_names.h"

namespace halfstep {

Path HubCache() {
  for (const auto& [variable, below] : {std::pair("HF_HUB_CACHE", "."),
                                        {"HUGGINGFACE_HUB_CACHE", "."},
                                        {"HF_HOME", "hub"},
                                        {"XDG_CACHE_HOME", "huggingface/hub"},
                                        {"HOME", ".cache/huggingface/hub"}}) {
    if (const char* value = std::getenv(variable); value != nullptr && *value != '\0')
      return (Path(value) / below).lexically_normal();
  }
  return "/.cache/huggingface/hub";
}

std::optional<Path> FindInHubCache(const std::string& name, const std::string& revision) {
  const StatusOr<Path> repository =
      RealPath(HubCache() / ("models--" + absl::StrReplaceAll(name, {{"/", "--"}})));
  if (!repository.ok()) return std::nullopt;
  const std::string commit(absl::StripAsciiWhitespace(
      ReadFile(*repository / "refs" / (revision.empty() ? "main" : revision), 100)
          .value_or(revision)));
  Path snapshot = *repository / "snapshots" / commit;
  std::error_code error;
  if (!IsHubName(commit) || !std::filesystem::is_directory(snapshot, error)) return std::nullopt;
  return snapshot;
}

}  // namespace halfstep
