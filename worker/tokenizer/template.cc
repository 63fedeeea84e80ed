// Parses a template's statements straight into closures.

#include "worker/tokenizer/template.h"

#include <functional>

#include "worker/tokenizer/template_expressions.h"

namespace halfstep::text {
namespace jinja {

constexpr int64_t kMaxLoopTurns = 1 << 20;

using Statement = std::function<void(Scope&)>;

namespace {

int64_t Weigh(const Value& value, int depth) {
  if (depth > kMaxNesting) throw Failure("it nests a value too deeply");
  if (!value.is_structured())
    return 1 + (value.is_string() ? std::ssize(value.get_ref<const std::string&>()) / 1024 : 0);
  int64_t weight = 1;
  for (const Value& item : value) weight += Weigh(item, depth + 1);
  return weight;
}

class Parser : ExpressionParser {
 public:
  using ExpressionParser::ExpressionParser;

  Statement Whole() {
    Statement block = Block();
    if (Next().kind != Kind::kEnd) Unexpected();
    return block;
  }
  bool marks_generation() const { return marks_generation_; }

 private:
  // Up to the word of a tag that ends a block, or to the end.
  Statement Block() {
    const Nesting nesting(*this);
    std::vector<Statement> statements;
    while (Next().kind != Kind::kEnd) {
      if (Next().kind == Kind::kText) {
        statements.emplace_back([text = Take()](Scope& scope) { scope.Write(text); });
      } else if (Accept("{{")) {
        statements.emplace_back(
            [value = Conditional()](Scope& scope) { scope.Write(ToText(value(scope))); });
        Expect("}}");
      } else {
        Expect("{%");
        if (Sees("elif") || Sees("else") || Sees("endif") || Sees("endfor") ||
            Sees("endgeneration"))
          break;
        statements.push_back(Tag());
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
    if (Accept("generation")) return Generation();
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
          if (scope.turns > kMaxLoopTurns) throw Failure("it takes too many steps");
          (member.empty() ? scope.frames.back()[name] : (*scope.Find(name))[member]) =
              std::move(result);
        };
  }

  Statement Generation() {
    marks_generation_ = true;
    Expect("%}");
    Statement body = Block();
    Expect("endgeneration");
    return [body = std::move(body)](Scope& scope) {
      const int64_t begin = std::ssize(scope.out);
      const size_t outer = scope.generated.size();
      body(scope);
      scope.generated.resize(outer);  // Blocks within this one add nothing.
      scope.generated.push_back({begin, std::ssize(scope.out)});
    };
  }

  Statement If() {
    const Nesting nesting(*this);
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
    Expression list = Operation();
    Expect("%}");
    Statement body = Block();
    Expect("endfor");
    return
        [names = std::move(names), list = std::move(list), body = std::move(body)](Scope& scope) {
          const Value items = ItemsOf(list(scope));
          const int64_t size = std::ssize(items);
          for (int64_t i = 0; i < size; ++i) {
            if (++scope.turns > kMaxLoopTurns) throw Failure("it takes too many steps");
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

  bool marks_generation_ = false;
};

}  // namespace
}  // namespace jinja

struct Template::Program {
  jinja::Statement run;
  bool marks_generation = false;
};

StatusOr<Template> Template::Parse(std::string_view source) {
  try {
    Template parsed;
    jinja::Parser parser(jinja::Lex(source));
    parsed.program_ =
        std::make_shared<const Program>(Program{parser.Whole(), parser.marks_generation()});
    return parsed;
  } catch (const jinja::Failure& failure) {
    return Invalid("{}", failure.what());
  }
}

bool Template::marks_generation() const { return program_->marks_generation; }

StatusOr<Template::Output> Template::Render(nlohmann::ordered_json variables) const {
  try {
    jinja::Scope scope;
    scope.frames.push_back(std::move(variables));
    program_->run(scope);
    return Output{std::move(scope.out), std::move(scope.generated)};
  } catch (const std::exception& failure) {
    return Invalid("{}", failure.what());
  }
}

}  // namespace halfstep::text
