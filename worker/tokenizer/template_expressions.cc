#include "worker/tokenizer/template_expressions.h"

#include <algorithm>
#include <array>
#include <charconv>

namespace halfstep::text::jinja {
namespace {

constexpr size_t kMaxLexemes = 20'000;

Expression Constant(Value value) {
  return [value = std::move(value)](Scope& /*scope*/) { return value; };
}

Expression Negation(Expression inner) {
  return [inner = std::move(inner)](Scope& scope) -> Value { return !IsTrue(inner(scope)); };
}

Expression Binary(std::string sign, Expression a, Expression b) {
  return [sign = std::move(sign), a = std::move(a), b = std::move(b)](Scope& scope) {
    Value first = a(scope);
    if (sign == "and" || sign == "or") return IsTrue(first) == (sign == "or") ? first : b(scope);
    return Operate(sign, first, b(scope));
  };
}

}  // namespace

ExpressionParser::ExpressionParser(std::vector<Lexeme> lexemes) : lexemes_(std::move(lexemes)) {
  if (lexemes_.size() > kMaxLexemes) throw Failure("it is too long");
}

const Lexeme& ExpressionParser::Next(size_t ahead) const {
  return lexemes_[std::min(at_ + ahead, lexemes_.size() - 1)];
}

bool ExpressionParser::Sees(std::string_view word, size_t ahead) const {
  return (Next(ahead).kind == Kind::kSign || Next(ahead).kind == Kind::kName) &&
         Next(ahead).text == word;
}

bool ExpressionParser::Accept(std::string_view word) {
  const bool seen = Sees(word);
  if (seen) ++at_;
  return seen;
}

void ExpressionParser::Unexpected() const {
  throw Failure(Next().kind == Kind::kEnd
                    ? "it ends too soon"
                    : "\"" + Next().text + "\" is not supported where it stands");
}

void ExpressionParser::Expect(std::string_view word) {
  if (!Accept(word)) Unexpected();
}

std::string ExpressionParser::Name() {
  if (Next().kind != Kind::kName) Unexpected();
  return Take();
}

Expression ExpressionParser::Conditional() {
  const Nesting nesting(*this);
  Expression value = Operation();
  if (!Accept("if")) return value;
  Expression condition = Operation();
  return [value = std::move(value), condition = std::move(condition),
          other = Accept("else") ? Conditional() : Constant(Undefined())](Scope& scope) {
    return (IsTrue(condition(scope)) ? value : other)(scope);
  };
}

Expression ExpressionParser::Operation(size_t level) {
  static const std::vector<std::vector<std::string>> kSigns = {
      {"or"},     {"and"}, {"==", "!=", "<", "<=", ">", ">=", "in"},
      {"+", "-"}, {"~"},   {"*", "//", "%"}};
  constexpr size_t kComparisons = 2;
  if (level == kSigns.size()) return Postfixed();
  Nesting nesting(*this);
  if (level == kComparisons && Accept("not")) return Negation(Operation(level));
  for (Expression left = Operation(level + 1);; nesting.Deepen()) {
    const bool negates = level == kComparisons && Sees("in", 1) && Accept("not");
    const auto sign =
        std::ranges::find_if(kSigns[level], [&](const std::string& one) { return Accept(one); });
    if (sign == kSigns[level].end()) return left;
    left = Binary(*sign, std::move(left), Operation(level + 1));
    if (negates) left = Negation(std::move(left));
  }
}

std::function<Arguments(Scope&)> ExpressionParser::ArgumentsUpTo(std::string_view close) {
  std::vector<std::pair<Expression, Expression>> given;  // With a name or a key, or with null.
  for (; !Accept(close); Sees(close) ? void() : Expect(",")) {
    Expression key = Sees("=", 1) ? Constant(Name()) : close == "}" ? Conditional() : nullptr;
    if (key) Expect(close == "}" ? ":" : "=");
    given.emplace_back(std::move(key), Conditional());
  }
  return [given = std::move(given)](Scope& scope) {
    Arguments arguments;
    for (const auto& [key, value] : given)
      (key ? arguments.named[ToText(key(scope))] : arguments.positional.emplace_back()) =
          value(scope);
    return arguments;
  };
}

Expression ExpressionParser::Subscript(Expression value) {
  std::array<Expression, 3> parts = {Constant(nullptr), Constant(nullptr), Constant(nullptr)};
  size_t colons = 0;
  for (;; ++colons) {
    if (!Sees(":") && !Sees("]")) parts[colons] = Conditional();
    if (colons == 2 || !Accept(":")) break;
  }
  Expect("]");
  return [value = std::move(value), parts = std::move(parts), colons](Scope& scope) {
    return colons == 0 ? Index(value(scope), parts[0](scope))
                       : Slice(value(scope), parts[0](scope), parts[1](scope), parts[2](scope));
  };
}

Expression ExpressionParser::Postfixed() {
  Nesting nesting(*this);
  if (Accept("-")) return Binary("-", Constant(0), Postfixed());
  for (Expression value = Primary();; nesting.Deepen()) {
    if (Accept("[")) {
      value = Subscript(std::move(value));
    } else if (Accept("is")) {
      const bool negates = Accept("not");
      value = [value = std::move(value), negates, name = Name()](Scope& scope) -> Value {
        return Test(name, value(scope)) != negates;
      };
    } else if (!Sees("(", 2) && Accept(".")) {
      value = [value = std::move(value), name = Name()](Scope& scope) {
        return Index(value(scope), name);
      };
    } else if (Accept(".") || Accept("|")) {
      std::string name = Name();
      value = [value = std::move(value), name = std::move(name),
               arguments = Accept("(") ? ArgumentsUpTo(")") : nullptr](Scope& scope) {
        return Apply(name, value(scope), arguments ? arguments(scope) : Arguments());
      };
    } else {
      return value;
    }
  }
}

Expression ExpressionParser::Primary() {
  if (Accept("(")) {
    Expression inner = Conditional();
    Expect(")");
    return inner;
  }
  if (Accept("["))
    return [items = ArgumentsUpTo("]")](Scope& scope) -> Value { return items(scope).positional; };
  if (Accept("{")) return [items = ArgumentsUpTo("}")](Scope& scope) { return items(scope).named; };
  if (Next().kind == Kind::kString) {
    std::string text;
    while (Next().kind == Kind::kString) text += Take();
    return Constant(text);
  }
  if (Next().kind == Kind::kNumber) {
    const std::string& digits = Next().text;
    int32_t number = 0;
    if (std::from_chars(digits.data(), digits.data() + digits.size(), number).ptr !=
        digits.data() + digits.size())
      Unexpected();
    ++at_;
    return Constant(number);
  }
  if (Accept("true") || Accept("True")) return Constant(true);
  if (Accept("false") || Accept("False")) return Constant(false);
  if (Accept("none") || Accept("None")) return Constant(nullptr);
  std::string name = Name();
  if (Accept("("))
    return [name = std::move(name), arguments = ArgumentsUpTo(")")](Scope& scope) {
      return CallFunction(name, arguments(scope));
    };
  return [name = std::move(name)](Scope& scope) {
    const Value* value = scope.Find(name);
    return value == nullptr ? Undefined() : *value;
  };
}

}  // namespace halfstep::text::jinja
