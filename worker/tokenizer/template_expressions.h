// Parses the expressions of a template straight into closures. A fault throws Failure.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "common/arithmetic.h"
#include "worker/tokenizer/template_values.h"

namespace halfstep::text::jinja {

inline constexpr int kMaxNesting = 200;

// The variables and the output of a template that is running.
struct Scope {
  std::vector<Value> frames;  // The innermost is last.
  std::string out;
  std::vector<Range> generated;  // The parts of `out` that {% generation %} blocks wrote.
  int64_t turns = 0;

  // Returns the innermost variable called `name`, or null.
  Value* Find(const std::string& name) {
    for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame) {
      if (frame->contains(name)) return &(*frame)[name];
    }
    return nullptr;
  }
  // Appends `text` to the output. Throws Failure beyond kMaxTextBytes.
  void Write(const std::string& text) {
    if (out.size() + text.size() > kMaxTextBytes) throw Failure("it makes too long a text");
    out += text;
  }
};

// A parsed expression, which evaluates itself in a scope.
using Expression = std::function<Value(Scope&)>;

// A place among the lexemes, and the grammar of expressions.
class ExpressionParser {
 public:
  using Kind = Lexeme::Kind;

  // Counts the depth of the closures that are made while it lives, which recurse when they run.
  class Nesting {
   public:
    explicit Nesting(ExpressionParser& parser) : depth_(parser.depth_), outside_(depth_) {
      Deepen();
    }
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;
    ~Nesting() { depth_ = outside_; }
    void Deepen() {
      if (++depth_ > kMaxNesting) throw Failure("it is nested too deeply");
    }

   private:
    int& depth_;
    const int outside_;
  };

  explicit ExpressionParser(std::vector<Lexeme> lexemes);

  // Returns the next lexeme, or the one `ahead` places after the next, without consuming it.
  const Lexeme& Next(size_t ahead = 0) const;
  // Returns whether Next(`ahead`) is the sign or name `word`.
  bool Sees(std::string_view word, size_t ahead = 0) const;
  // Consumes `word` if it comes next, and returns whether it did.
  bool Accept(std::string_view word);
  // Consumes `word`, or throws Failure if something else comes next.
  void Expect(std::string_view word);
  // Throws a Failure that names the next lexeme.
  [[noreturn]] void Unexpected() const;
  // Consumes the next lexeme, and returns its text.
  std::string Take() { return lexemes_[at_++].text; }
  // Consumes the next lexeme, which must be a name, and returns its text.
  std::string Name();

  // Parses any expression.
  Expression Conditional();
  // Parses an expression without `if`, whose operators have precedence `level` or higher.
  Expression Operation(size_t level = 0);

 private:
  // These two start after the opening bracket.
  std::function<Arguments(Scope&)> ArgumentsUpTo(std::string_view close);
  Expression Subscript(Expression value);
  Expression Postfixed();
  Expression Primary();

  std::vector<Lexeme> lexemes_;
  size_t at_ = 0;
  int depth_ = 0;
};

}  // namespace halfstep::text::jinja
