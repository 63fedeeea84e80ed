// Characters of valid UTF-8.
#pragma once

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "common/text.h"

namespace halfstep::text {

// Returns the number of bytes in the character that starts with the byte `lead`.
inline size_t LengthOfCharacter(char lead) {
  return std::max<size_t>(1, utf8proc_utf8class[static_cast<unsigned char>(lead)]);
}

// Returns the first code point of `text`.
inline int32_t FirstCharacter(std::string_view text) {
  int32_t code = 0;
  utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &code);
  return code;
}

// Returns the bytes of the last character of `text`, which is not empty.
inline std::string_view LastCharacter(std::string_view text) {
  size_t at = text.size() - 1;
  while (at > 0 && IsContinuationByte(text[at])) --at;
  return text.substr(at);
}

// Appends the code point `code` to `text`.
inline void AppendCharacter(int32_t code, std::string& text) {
  std::array<uint8_t, 4> bytes{};
  text.append(reinterpret_cast<const char*>(bytes.data()),
              utf8proc_encode_char(code, bytes.data()));
}

// Returns whether the code point `code` has Unicode's White_Space property.
inline bool IsWhiteSpace(int32_t code) {
  const utf8proc_category_t category = utf8proc_category(code);
  return (code >= '\t' && code <= '\r') || code == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

// Returns `text` without leading white space.
inline std::string_view TrimStart(std::string_view text) {
  while (!text.empty() && IsWhiteSpace(FirstCharacter(text)))
    text.remove_prefix(LengthOfCharacter(text[0]));
  return text;
}

// Returns `text` without trailing white space.
inline std::string_view TrimEnd(std::string_view text) {
  while (!text.empty() && IsWhiteSpace(FirstCharacter(LastCharacter(text))))
    text.remove_suffix(LastCharacter(text).size());
  return text;
}

}  // namespace halfstep::text
