#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace halfstep::text::jinja {

// It gets no further than Template.
struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Lexeme {
  enum class Kind : uint8_t { kText, kSign, kName, kString, kNumber, kEnd };
  Kind kind = Kind::kEnd;
  std::string text;  // The brackets of tags are signs.
};

// Drops comments, and the white space that tags swallow. The last lexeme is kEnd.
std::vector<Lexeme> Lex(std::string_view source);

}  // namespace halfstep::text::jinja
