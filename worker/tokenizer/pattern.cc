#include "worker/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <nlohmann/json.hpp>
#include <pcre2.h>

#include <array>

namespace halfstep::text {
namespace {

std::string ErrorText(int code) {
  std::array<PCRE2_UCHAR, 200> buffer{};
  pcre2_get_error_message(code, buffer.data(), buffer.size());
  return reinterpret_cast<const char*>(buffer.data());
}

// What one thread needs to match.
struct Matcher {
  Matcher() {
    pcre2_jit_stack_assign(context.get(), nullptr, stack.get());
    pcre2_set_match_limit(context.get(), 1U << 30);
  }

  template <typename T>
  using Owned = std::unique_ptr<T, void (*)(T*)>;
  Owned<pcre2_match_data> data{pcre2_match_data_create(1, nullptr), &pcre2_match_data_free};
  Owned<pcre2_match_context> context{pcre2_match_context_create(nullptr),
                                     &pcre2_match_context_free};
  Owned<pcre2_jit_stack> stack{pcre2_jit_stack_create(32 << 10, 64 << 20, nullptr),
                               &pcre2_jit_stack_free};
};

}  // namespace

StatusOr<Pattern> Pattern::Make(std::string_view source, uint32_t options) {
  int error = 0;
  PCRE2_SIZE place = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                                   options | PCRE2_UTF, &error, &place, nullptr);
  if (code == nullptr) return Invalid("a pattern cannot be compiled: {}", ErrorText(error));
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // Where that is not allowed, it is interpreted.
  Pattern pattern;
  pattern.code_.reset(code, &pcre2_code_free);
  return pattern;
}

StatusOr<Pattern> Pattern::Compile(std::string_view expression) {
  // PCRE2's \s also has U+180E, which Oniguruma's has not.
  std::string source;
  for (size_t i = 0; i < expression.size(); i += expression[i] == '\\' ? 2 : 1) {
    const std::string_view atom = expression.substr(i, expression[i] == '\\' ? 2 : 1);
    source += atom == "\\s" ? "\\p{White_Space}" : atom == "\\S" ? "\\P{White_Space}" : atom;
  }
  return Make(source, PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C);
}

StatusOr<Pattern> Pattern::Literal(std::string_view text) { return Make(text, PCRE2_LITERAL); }

StatusOr<Pattern> Pattern::Read(const nlohmann::json& pattern) {
  return pattern.contains("String") ? Literal(pattern.at("String").get<std::string>())
                                    : Compile(pattern.at("Regex").get<std::string>());
}

Status Pattern::Cut(std::string_view text, Visitor visit) const {
  thread_local const Matcher matcher;
  for (size_t at = 0; at < text.size();) {
    const int found =
        pcre2_match(static_cast<pcre2_code*>(code_.get()),
                    reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), at,
                    PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, matcher.data.get(), matcher.context.get());
    if (found == PCRE2_ERROR_NOMATCH) return visit(text.substr(at), false);
    if (found < 0) return Invalid("the tokenizer's pattern gave up: {}", ErrorText(found));
    const PCRE2_SIZE* match = pcre2_get_ovector_pointer(matcher.data.get());
    const size_t begin = match[0];
    const size_t end = match[1];  // Read first, as `visit` may match too.
    if (begin > at) HS_RETURN_IF_ERROR(visit(text.substr(at, begin - at), false));
    HS_RETURN_IF_ERROR(visit(text.substr(begin, end - begin), true));
    at = end;
  }
  return OkStatus();
}

}  // namespace halfstep::text
