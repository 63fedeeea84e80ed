#include "worker/data/cache_folder.h"

#include <absl/strings/numbers.h>
#include <absl/time/time.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <map>

#include "common/text.h"

namespace halfstep {
namespace {

constexpr uint32_t kDefaultLimitMebibytes = 20 << 10;

bool IsCacheName(const std::string& name) {
  return name.find_first_not_of("0123456789abcdef") == 16 && name.substr(16) == ".tokens";
}

}  // namespace

Path TokenCacheFolder(const Sandbox& sandbox) {
  if (const char* chosen = std::getenv("HALFSTEP_CACHE"); chosen != nullptr && *chosen != '\0')
    return chosen;
  for (const auto& [variable, below] :
       {std::pair("XDG_CACHE_HOME", "halfstep"), {"HOME", ".cache/halfstep"}}) {
    const char* value = std::getenv(variable);
    if (sandbox.confines() || value == nullptr || access(value, W_OK) != 0) continue;
    Path folder = Path(value) / below;
    // The caches hold the text of files that may be private.
    if (MakeFolders(folder).ok()) chmod(folder.c_str(), S_IRWXU);
    return folder;
  }
  return sandbox.volume / kTokenCacheFolder;
}

void MarkTokenCacheInUse(const File& file) {
  flock(file.descriptor(), LOCK_SH | LOCK_NB);
  const std::array<timespec, 2> times = {{{.tv_nsec = UTIME_NOW}, {.tv_nsec = UTIME_OMIT}}};
  futimens(file.descriptor(), times.data());
}

Status PruneTokenCaches(const Path& folder) {
  uint32_t mebibytes = kDefaultLimitMebibytes;
  if (const char* given = std::getenv("HALFSTEP_CACHE_LIMIT_MIB");
      given != nullptr && !absl::SimpleAtoi(given, &mebibytes))
    return Invalid("HALFSTEP_CACHE_LIMIT_MIB is \"{}\", but must be a whole number",
                   Printable(given));
  int64_t excess = -(int64_t{mebibytes} << 20);
  std::multimap<absl::Time, std::pair<Path, int64_t>> caches;  // By their last use.
  for (const std::string& name : ListFolder(folder).value_or(std::vector<std::string>())) {
    struct stat info{};
    if (!IsCacheName(name) || stat((folder / name).c_str(), &info) != 0) continue;
    excess += info.st_size;
    caches.emplace(absl::TimeFromTimespec(info.st_atim), std::pair(folder / name, info.st_size));
  }
  for (auto cache = caches.begin(); cache != caches.end() && excess > 0; ++cache) {
    const auto& [path, size] = cache->second;
    if (const StatusOr<File> unused = File::Lock(path); unused.ok() && RemoveTree(path).ok())
      excess -= size;
  }
  return OkStatus();
}

}  // namespace halfstep
