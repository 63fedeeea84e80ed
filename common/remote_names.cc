#include "common/remote_names.h"

#include <algorithm>
#include <cctype>

namespace halfstep {

bool IsHubName(std::string_view name) {
  const auto is_allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '_' || letter == '.' ||
           letter == '/';
  };
  return !name.empty() && std::isalnum(static_cast<unsigned char>(name.front())) != 0 &&
         name.back() != '/' && std::ranges::all_of(name, is_allowed) &&
         std::ranges::count(name, '/') <= 1 && name.find("..") == std::string_view::npos;
}

bool IsUrl(std::string_view source) {
  const size_t end = source.find("://");
  return end != std::string_view::npos && source.find('/') > end && !source.starts_with("hf://");
}

bool NamesRemoteData(std::string_view source, const std::filesystem::path& folder) {
  if (IsUrl(source) || source.starts_with("hf://")) return true;
  const std::filesystem::path name = source.substr(0, source.find_first_of(":@"));
  // A name on the hub may end in a version, such as "-v0.1", but not in a file's extension.
  const std::string extension = name.extension();
  std::error_code error;
  return IsHubName(name.string()) && name.has_parent_path() &&
         (extension.size() < 2 || std::isdigit(static_cast<unsigned char>(extension[1])) != 0) &&
         !std::filesystem::exists(folder / name.parent_path(), error);
}

}  // namespace halfstep
