// Parses a template straight into closures.

#include "worker/text/template.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <functional>

#include "worker/text/template_values.h"

namespace halfstep::text {
namespace jinja {

constexpr size_t kMostLexemes = 20'000;
constexpr int kMostNesting = 200;
constexpr int64_t kMostLoopTurns = 1 << 20;

struct Scope {
  std::vector<Value> frames;  // The innermost is last.
  std::string out;
  int64_t turns = 0;

  Value* Find(const std::string& name) {
    for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame) {
      if (frame->contains(name)) return &(*frame)[name];
    }
    return nullptr;
  }
  void Write(const std::string& text) {
    if (out.size() + text.size() > kMostTextBytes) throw Failure("it makes too long a text");
    out += text;
  }
};

using Expression = std::function<Value(Scope&)>;
using Statement = std::function<void(Scope&)>;

namespace {

int64_t Weigh(const Value& value, int depth) {
  if (depth > kMostNesting) throw Failure("it nests a value too deeply");
  if (!value.is_structured())
    return 1 + (value.is_string() ? std::ssize(value.get_ref<const std::string&>()) / 1024 : 0);
  int64_t weight = 1;
  for (const Value& item : value) weight += Weigh(item, depth + 1);
  return weight;
}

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

class Parser {
 public:
  explicit Parser(std::vector<Lexeme> lexemes) : lexemes_(std::move(lexemes)) {
    if (lexemes_.size() > kMostLexemes) throw Failure("it is too long");
  }

  Statement Whole() {
    Statement block = Block();
    if (Next().kind != Kind::kEnd) Unexpected();
    return block;
  }

 private:
  using Kind = Lexeme::Kind;

  // Counts the depth of the closures that are made while it lives, which recurse when they run.
  class Nesting {
   public:
    explicit Nesting(int& depth) : depth_(depth), outside_(depth) { Deepen(); }
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;
    ~Nesting() { depth_ = outside_; }
    void Deepen() {
      if (++depth_ > kMostNesting) throw Failure("it is nested too deeply");
    }

   private:
    int& depth_;
    const int outside_;
  };

  const Lexeme& Next(size_t ahead = 0) const {
    return lexemes_[std::min(at_ + ahead, lexemes_.size() - 1)];
  }
  bool Sees(std::string_view word, size_t ahead = 0) const {
    return (Next(ahead).kind == Kind::kSign || Next(ahead).kind == Kind::kName) &&
           Next(ahead).text == word;
  }
  bool Accept(std::string_view word) {
    const bool seen = Sees(word);
    if (seen) ++at_;
    return seen;
  }
  [[noreturn]] void Unexpected() const {
    throw Failure(Next().kind == Kind::kEnd
                      ? "it ends too soon"
                      : "\"" + Next().text + "\" is not supported where it stands");
  }
  void Expect(std::string_view word) {
    if (!Accept(word)) Unexpected();
  }
  std::string Name() {
    if (Next().kind != Kind::kName) Unexpected();
    return lexemes_[at_++].text;
  }

  // Up to the word of a tag that ends a block, or to the end.
  Statement Block() {
    const Nesting nesting(depth_);
    std::vector<Statement> statements;
    while (Next().kind != Kind::kEnd) {
      if (Next().kind == Kind::kText) {
        statements.emplace_back([text = lexemes_[at_++].text](Scope& scope) { scope.Write(text); });
      } else if (Accept("{{")) {
        statements.emplace_back(
            [value = Conditional()](Scope& scope) { scope.Write(ToText(value(scope))); });
        Expect("}}");
      } else {
        Expect("{%");
        if (Sees("elif") || Sees("else") || Sees("endif") || Sees("endfor")) break;
        if (Statement tag = Tag()) statements.push_back(std::move(tag));
        Expect("%}");
      }
    }
    return [statements = std::move(statements)](Scope& scope) {
      for (const Statement& statement : statements) statement(scope);
    };
  }

  Statement Tag() {
    if (Accept("if")) return If();
    if (Accept("for")) return For();
    if (Accept("generation") || Accept("endgeneration")) return nullptr;
    Expect("set");
    std::string name = Name();
    std::string member = Accept(".") ? Name() : "";
    Expect("=");
    return
        [name = std::move(name), member = std::move(member), value = Conditional()](Scope& scope) {
          Value result = value(scope);
          if (!member.empty() && scope.Find(name) == nullptr)
            throw Failure(name + " is not a namespace");
          // Its size counts, or a value could grow without bound by being put within itself.
          if (result.is_structured()) scope.turns += Weigh(result, 0);
          if (scope.turns > kMostLoopTurns) throw Failure("it takes too many steps");
          (member.empty() ? scope.frames.back()[name] : (*scope.Find(name))[member]) =
              std::move(result);
        };
  }

  Statement If() {
    const Nesting nesting(depth_);
    Expression condition = Conditional();
    Expect("%}");
    Statement then = Block();
    Statement otherwise = [](Scope& /*scope*/) {};
    if (Accept("elif")) {
      otherwise = If();
    } else {
      if (Accept("else")) {
        Expect("%}");
        otherwise = Block();
      }
      Expect("endif");
    }
    return [condition = std::move(condition), then = std::move(then),
            otherwise = std::move(otherwise)](Scope& scope) {
      (IsTrue(condition(scope)) ? then : otherwise)(scope);
    };
  }

  Statement For() {
    std::vector<std::string> names = {Name()};
    while (Accept(",")) names.push_back(Name());
    Expect("in");
    Expression list = Operation(0);
    Expect("%}");
    Statement body = Block();
    Expect("endfor");
    return
        [names = std::move(names), list = std::move(list), body = std::move(body)](Scope& scope) {
          const Value items = ItemsOf(list(scope));
          const int64_t size = std::ssize(items);
          for (int64_t i = 0; i < size; ++i) {
            if (++scope.turns > kMostLoopTurns) throw Failure("it takes too many steps");
            Value frame = {{"loop",
                            {{"index", i + 1},
                             {"index0", i},
                             {"first", i == 0},
                             {"last", i + 1 == size},
                             {"length", size}}}};
            for (size_t j = 0; j < names.size(); ++j)
              frame[names[j]] = names.size() == 1 ? items[i] : items[i].at(j);
            scope.frames.push_back(std::move(frame));
            body(scope);
            scope.frames.pop_back();
          }
        };
  }

  Expression Conditional() {
    const Nesting nesting(depth_);
    Expression value = Operation(0);
    if (!Accept("if")) return value;
    Expression condition = Operation(0);
    return [value = std::move(value), condition = std::move(condition),
            other = Accept("else") ? Conditional() : Constant(Undefined())](Scope& scope) {
      return (IsTrue(condition(scope)) ? value : other)(scope);
    };
  }

  // The signs of each level bind more tightly than those before.
  Expression Operation(size_t level) {
    static const std::vector<std::vector<std::string>> kSigns = {
        {"or"},     {"and"}, {"==", "!=", "<", "<=", ">", ">=", "in"},
        {"+", "-"}, {"~"},   {"*", "//", "%"}};
    constexpr size_t kComparisons = 2;
    if (level == kSigns.size()) return Postfixed();
    Nesting nesting(depth_);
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

  // After the opening bracket.
  std::function<Arguments(Scope&)> ArgumentsUpTo(std::string_view close) {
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

  // After the opening bracket.
  Expression Subscript(Expression value) {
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

  Expression Postfixed() {
    Nesting nesting(depth_);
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

  Expression Primary() {
    if (Accept("(")) {
      Expression inner = Conditional();
      Expect(")");
      return inner;
    }
    if (Accept("["))
      return
          [items = ArgumentsUpTo("]")](Scope& scope) -> Value { return items(scope).positional; };
    if (Accept("{"))
      return [items = ArgumentsUpTo("}")](Scope& scope) { return items(scope).named; };
    if (Next().kind == Kind::kString) {
      std::string text;
      while (Next().kind == Kind::kString) text += lexemes_[at_++].text;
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

  std::vector<Lexeme> lexemes_;
  size_t at_ = 0;
  int depth_ = 0;
};

}  // namespace
}  // namespace jinja

struct Template::Program {
  jinja::Statement run;
};

StatusOr<Template> Template::Parse(std::string_view source) {
  try {
    Template parsed;
    parsed.program_ =
        std::make_shared<const Program>(Program{jinja::Parser(jinja::Lex(source)).Whole()});
    return parsed;
  } catch (const jinja::Failure& failure) {
    return Invalid("{}", failure.what());
  }
}

StatusOr<std::string> Template::Render(nlohmann::ordered_json variables) const {
  try {
    jinja::Scope scope;
    scope.frames.push_back(std::move(variables));
    program_->run(scope);
    return std::move(scope.out);
  } catch (const std::exception& failure) {
    return Invalid("{}", failure.what());
  }
}

}  // namespace halfstep::text
