#include "worker/tokenizer/template_lexer.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "worker/tokenizer/unicode.h"

namespace halfstep::text::jinja {
namespace {

using Kind = Lexeme::Kind;

std::string_view Take(std::string_view& rest, size_t count) {
  const std::string_view taken = rest.substr(0, count);
  rest.remove_prefix(taken.size());
  return taken;
}

std::string TakeString(std::string_view& rest) {
  const char quote = Take(rest, 1)[0];
  std::string text;
  while (!rest.starts_with(quote)) {
    if (rest.size() < 2) throw Failure("a string has no end");
    const char letter = Take(rest, 1)[0];
    const char escaped = letter == '\\' ? rest[0] : '\0';
    if (const size_t simple = std::string_view("ntr\\'\"").find(escaped);
        simple != std::string_view::npos) {
      text += "\n\t\r\\'\""[simple];
      rest.remove_prefix(1);
    } else if (escaped == 'u' || escaped == 'x') {
      const std::string_view digits = Take(rest, rest[0] == 'u' ? 5 : 3).substr(1);
      uint16_t code = 0;
      std::from_chars(digits.begin(), digits.end(), code, 16);
      AppendCharacter(code, text);
    } else {
      text += letter;
    }
  }
  rest.remove_prefix(1);
  return text;
}

Lexeme TakeLexeme(std::string_view& rest) {
  const auto is_word = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_';
  };
  if (rest.empty()) throw Failure("a tag has no end");
  if (rest[0] == '"' || rest[0] == '\'') return {Kind::kString, TakeString(rest)};
  if (is_word(rest[0])) {
    const Kind kind =
        std::isdigit(static_cast<unsigned char>(rest[0])) != 0 ? Kind::kNumber : Kind::kName;
    return {kind, std::string(Take(rest, std::ranges::find_if_not(rest, is_word) - rest.begin()))};
  }
  const bool is_pair = rest.starts_with("//") ||
                       (rest.size() > 1 && rest[1] == '=' && rest.find_first_of("=!<>") == 0);
  return {Kind::kSign, std::string(Take(rest, is_pair ? 2 : LengthOfCharacter(rest[0])))};
}

// Up to and with the tag's end. Returns the sign before that, which steers white space, or 0.
char TakeTag(std::string_view& rest, char kind, std::vector<Lexeme>& lexemes) {
  const std::string close = {kind == '{' ? '}' : kind, '}'};
  if (kind == '#') {
    const size_t end = rest.find(close);
    if (end == std::string_view::npos) throw Failure("a comment has no end");
    return Take(rest, end + 2).ends_with("-#}") ? '-' : 0;
  }
  lexemes.push_back({Kind::kSign, {'{', kind}});
  for (int braces = 0;;) {
    rest = TrimStart(rest);
    const char sign = rest.find_first_of("-+") == 0 ? rest[0] : '\0';
    if (braces == 0 && rest.substr(sign == 0 ? 0 : 1).starts_with(close)) {
      rest.remove_prefix(sign == 0 ? 2 : 3);
      lexemes.push_back({Kind::kSign, close});
      return sign;
    }
    const Lexeme& lexeme = lexemes.emplace_back(TakeLexeme(rest));
    if (lexeme.kind == Kind::kSign) braces += lexeme.text == "{" ? 1 : lexeme.text == "}" ? -1 : 0;
  }
}

}  // namespace

std::vector<Lexeme> Lex(std::string_view source) {
  if (source.ends_with('\n')) source.remove_suffix(1);
  std::vector<Lexeme> lexemes;
  for (std::string_view rest = source; !rest.empty();) {
    size_t open = rest.find('{');
    while (open != std::string_view::npos && rest.substr(open + 1, 1).find_first_of("{%#") != 0)
      open = rest.find('{', open + 1);
    const bool starts_line = rest.data() == source.data() || *(rest.data() - 1) == '\n';
    std::string_view text = Take(rest, open);
    const char kind = rest.empty() ? '{' : Take(rest, 2)[1];
    const char before = rest.find_first_of("-+") == 0 ? Take(rest, 1)[0] : '\0';
    // A block or a comment that is alone on its line leaves neither its indent nor its newline.
    const size_t indent = text.find_last_not_of(" \t") + 1;
    if (before == 0 && kind != '{' && (indent == 0 ? starts_line : text[indent - 1] == '\n'))
      text = text.substr(0, indent);
    lexemes.push_back({Kind::kText, std::string(before == '-' ? TrimEnd(text) : text)});
    if (open == std::string_view::npos) break;
    const char after = TakeTag(rest, kind, lexemes);
    if (after == '-') rest = TrimStart(rest);
    if (after == 0 && kind != '{' && rest.starts_with('\n')) rest.remove_prefix(1);
  }
  lexemes.emplace_back();
  return lexemes;
}

}  // namespace halfstep::text::jinja
