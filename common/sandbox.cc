#include "common/sandbox.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/ascii.h>
#include <fmt/format.h>
#include <glob.h>

#include <algorithm>

namespace halfstep {
namespace {

// So that the folders that exist are taken as they are, even if they look like globs.
Path EscapeExisting(const Path& pattern) {
  Path escaped;
  Path so_far;
  for (const Path& part : pattern) {
    std::error_code error;
    const bool exists = std::filesystem::exists(so_far /= part, error);
    std::string text;
    for (const char letter : part.string()) {
      if (exists && std::string_view("*?[\\").find(letter) != std::string_view::npos) text += '\\';
      text += letter;
    }
    escaped /= text;
  }
  return escaped;
}

}  // namespace

Status CheckOwnerName(const std::string& name) {
  constexpr size_t kMaxBytes = 64;
  const auto is_allowed = [](char letter) {
    return absl::ascii_isalnum(letter) || letter == '.' || letter == '_' || letter == '-';
  };
  if (!name.empty() && name.size() <= kMaxBytes && absl::ascii_isalnum(name.front()) &&
      std::ranges::all_of(name, is_allowed) && name != "submitter")
    return OkStatus();
  return Invalid(
      "an owner's name has up to {} letters, digits, dots, hyphens and underscores, starts with a "
      "letter or a digit, and is not \"submitter\"",
      kMaxBytes);
}

bool HasHiddenName(const Path& path) {
  return std::ranges::any_of(
      path, [](const Path& name) { return name != "." && name.string().starts_with('.'); });
}

bool IsWithin(const Path& path, const Path& folder) {
  const Path relative = path.lexically_normal().lexically_relative(folder.lexically_normal());
  return !relative.empty() && *relative.begin() != "..";
}

StatusOr<Path> FollowLinks(const Path& path) {
  std::error_code error;
  Path real = std::filesystem::current_path(error);
  // Name by name, since a ".." after one that is missing may lead back to a link.
  for (const Path& part : path) {
    if (part.empty() || part == ".") continue;
    real = part == ".." ? real.parent_path() : real / part;
    if (!std::filesystem::is_symlink(real, error)) continue;
    real = std::filesystem::canonical(real, error);
    if (error) return Invalid("{} goes through a link that leads nowhere", path.string());
  }
  return real;
}

bool Sandbox::IsAnothers(const Path& real) const {
  if (owner.empty() || IsWithin(real, home())) return false;
  const Path users = volume / kUsersFolder;
  return (IsWithin(real, users) && !IsWithin(users, real)) ||
         IsWithin(real, volume / kTokenCacheFolder);
}

StatusOr<Path> Sandbox::Locate(const Path& path) const {
  if (path.string().find('\0') != std::string::npos) return Invalid("a path has a zero byte in it");
  if (!confines()) return volume / path;
  HS_ASSIGN_OR_RETURN(const Path real, FollowLinks(volume / path));
  if (std::ranges::any_of(roots, [&](const Path& root) { return IsWithin(real, root); }))
    return volume / path;
  return Invalid(
      "{} is outside the folders that jobs may use ({}); `halfstep cp` puts files on the volume",
      path.string(), fmt::join(std::vector<std::string>(roots.begin(), roots.end()), ", "));
}

StatusOr<Path> Sandbox::LocateInput(const Path& path) const {
  HS_ASSIGN_OR_RETURN(Path located, Locate(path));
  if (!confines()) return located;
  HS_ASSIGN_OR_RETURN(const Path real, FollowLinks(located));
  if (!state_folder.empty() && IsWithin(real, state_folder))
    return Invalid("{} is the coordinator's own", path.string());
  if (IsAnothers(real) || (!owner.empty() && IsWithin(volume / kUsersFolder, real)))
    return Invalid("{} has other owners' files, which {}'s jobs may not read", path.string(),
                   owner);
  // The way up from another root starts with "..", which counts as hidden.
  const auto shows = [&](const Path& root) {
    return !HasHiddenName(real.lexically_relative(root));
  };
  if (std::ranges::any_of(roots, shows)) return located;
  return Invalid("{} has a name that starts with a dot, which jobs may not read", path.string());
}

StatusOr<Path> Sandbox::LocateFolder(const Path& path) const {
  HS_ASSIGN_OR_RETURN(Path folder, LocateInput(path));
  for (const std::string& name : ListFolder(folder).value_or(std::vector<std::string>())) {
    if (!HasHiddenName(name)) HS_RETURN_IF_ERROR(LocateInput(path / name).status());
  }
  return folder;
}

StatusOr<std::vector<Path>> Sandbox::Expand(const std::string& pattern) const {
  HS_ASSIGN_OR_RETURN(const Path literal, LocateInput(pattern));
  std::error_code error;
  if (pattern.find_first_of("*?[") == std::string::npos || std::filesystem::exists(literal, error))
    return std::vector{literal};
  glob_t matches{};
  const absl::Cleanup release = [&] { globfree(&matches); };
  glob(EscapeExisting(literal).c_str(), GLOB_NOSORT, nullptr, &matches);
  std::vector<Path> paths(matches.gl_pathv, matches.gl_pathv + matches.gl_pathc);
  // One answer for both, so that it tells nothing of what is outside. ".*" matches "..".
  if (paths.empty() ||
      !std::ranges::all_of(paths, [this](const Path& path) { return LocateInput(path).ok(); })) {
    return Invalid("no file matches {}{}", literal.string(),
                   confines() ? ", or one is outside the folders that jobs may use" : "");
  }
  std::ranges::sort(paths);  // Not by locale, which may differ between workers.
  return paths;
}

}  // namespace halfstep
