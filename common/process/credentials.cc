#include "common/process/credentials.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include <algorithm>

#include "common/text_reader.h"

namespace halfstep {

StatusOr<std::vector<std::string>> ReadTokens(const Path& path) {
  constexpr size_t kMinBytes = 16;
  constexpr size_t kMaxBytes = 1024;
  HS_ASSIGN_OR_RETURN(const std::string text, ReadTextOrPipe(path, 1 << 20));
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
