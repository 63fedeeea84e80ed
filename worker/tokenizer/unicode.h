// Characters of valid UTF-8.
#pragma once

#include <utf8proc.h>

#include <array>
#include <string>
#include <string_view>

namespace halfstep::text {

inline size_t LengthOfCharacter(char lead) {
  const auto byte = static_cast<unsigned char>(lead);
  return 1 + (byte >= 0xc0 ? 1 : 0) + (byte >= 0xe0 ? 1 : 0) + (byte >= 0xf0 ? 1 : 0);
}

inline int32_t FirstCharacter(std::string_view text) {
  int32_t code = 0;
  utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &code);
  return code;
}

// The bytes of the last one, in text that is not empty.
inline std::string_view LastCharacter(std::string_view text) {
  size_t at = text.size() - 1;
  while (at > 0 && (text[at] & 0xc0) == 0x80) --at;
  return text.substr(at);
}

inline void AppendCharacter(int32_t code, std::string& text) {
  std::array<uint8_t, 4> bytes{};
  text.append(reinterpret_cast<const char*>(bytes.data()),
              utf8proc_encode_char(code, bytes.data()));
}

inline bool IsWhiteSpace(int32_t code) {
  const utf8proc_category_t category = utf8proc_category(code);
  return (code >= '\t' && code <= '\r') || code == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

inline std::string_view TrimStart(std::string_view text) {
  while (!text.empty() && IsWhiteSpace(FirstCharacter(text)))
    text.remove_prefix(LengthOfCharacter(text[0]));
  return text;
}

inline std::string_view TrimEnd(std::string_view text) {
  while (!text.empty() && IsWhiteSpace(FirstCharacter(LastCharacter(text))))
    text.remove_suffix(LastCharacter(text).size());
  return text;
}

}  // namespace halfstep::text
