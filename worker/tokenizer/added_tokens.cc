#include "worker/tokenizer/added_tokens.h"

#include "worker/tokenizer/unicode.h"

namespace halfstep::text {
namespace {

bool StartsWithWordCharacter(std::string_view text) {
  const utf8proc_category_t category = utf8proc_category(FirstCharacter(text));
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
         category == UTF8PROC_CATEGORY_PC;
}

}  // namespace

void AddedTokens::Add(std::string_view content, Token token) {
  if (content.empty()) return;
  first_bytes_.set(static_cast<unsigned char>(content[0]));
  int32_t node = 0;
  for (const char byte : content)
    node = edges_.try_emplace({node, byte}, static_cast<int32_t>(edges_.size()) + 1).first->second;
  ends_.try_emplace(node, token);
}

std::optional<AddedTokens::Match> AddedTokens::Find(std::string_view text) const {
  for (size_t start = 0; start < text.size(); ++start) {
    if (!first_bytes_[static_cast<unsigned char>(text[start])]) continue;
    const Token* token = nullptr;
    size_t end = start;
    for (auto [at, node] = std::pair(start, 0); at < text.size(); ++at) {
      const auto edge = edges_.find(std::pair(node, text[at]));
      if (edge == edges_.end()) break;
      node = edge->second;
      if (const auto found = ends_.find(node); found != ends_.end())
        std::tie(token, end) = std::pair(&found->second, at + 1);
    }
    if (token == nullptr) continue;
    const std::string_view before = text.substr(0, start);
    const std::string_view after = text.substr(end);
    if (token->whole_word && ((!before.empty() && StartsWithWordCharacter(LastCharacter(before))) ||
                              (!after.empty() && StartsWithWordCharacter(after)))) {
      start = end - 1;
      continue;
    }
    return Match{token->takes_space_before ? TrimEnd(before) : before, token->id,
                 token->takes_space_after ? TrimStart(after) : after};
  }
  return std::nullopt;
}

}  // namespace halfstep::text
