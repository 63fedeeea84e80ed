#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace halfstep::text::jinja {

// An error in parsing or running a template. Template catches each Failure and returns a Status.
struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// One token of a template's source.
struct Lexeme {
  enum class Kind : uint8_t { kText, kSign, kName, kString, kNumber, kEnd };
  Kind kind = Kind::kEnd;
  std::string text;  // The brackets of tags are signs.
};

// Cuts `source` into lexemes, without comments and the white space that tags swallow. The last
// lexeme is kEnd.
std::vector<Lexeme> Lex(std::string_view source);

}  // namespace halfstep::text::jinja
