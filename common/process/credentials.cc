#include "common/process/credentials.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include <algorithm>

#include "common/text.h"

namespace halfstep {

StatusOr<std::vector<std::string>> ReadTokens(const Path& path) {
  constexpr size_t kMinBytes = 16;
  constexpr size_t kMaxBytes = 1024;
  HS_ASSIGN_OR_RETURN(std::string text, ReadFile(path, 1 << 20));
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  // Windows PowerShell's `>` writes UTF-16, and a token is ASCII.
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff"))
    std::erase(text.erase(0, 2), '\0');
  std::vector<std::string> tokens;
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    const std::string token(absl::StripAsciiWhitespace(line));
    if (token.empty() || token.starts_with('#')) continue;
    if (token.size() < kMinBytes || token.size() > kMaxBytes ||
        !std::ranges::all_of(token, absl::ascii_isgraph)) {
      return Invalid(
          "line {} of {} is not a token: that is {} to {} ASCII characters with no space, as "
          "`openssl rand -hex 32` prints",
          number, path.string(), kMinBytes, kMaxBytes);
    }
    tokens.push_back(token);
  }
  return tokens;
}

}  // namespace halfstep
