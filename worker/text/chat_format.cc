#include "worker/text/chat_format.h"

#include <algorithm>
#include <array>

#include "common/text.h"

namespace halfstep::text {
namespace {

struct Marks {
  const char* start;
  const char* assistant;
  std::array<const char*, 2> ends;
};

constexpr std::array kFormats = {
    Marks{"<|im_start|>", "assistant\n", {"<|im_end|>", "<|im_end|>"}},
    Marks{"<|start_header_id|>", "assistant<|end_header_id|>\n\n", {"<|eot_id|>", "<|eom_id|>"}}};

// The name that people know a template by.
std::string NameOfFormat(const std::string& source) {
  for (const auto& [mark, name] : {std::pair("<<SYS>>", "Llama 2's"),
                                   {"[INST]", "Mistral's"},
                                   {"<start_of_turn>", "Gemma's"},
                                   {"<|assistant|>", "Zephyr's or Phi's"},
                                   {"### Instruction", "Alpaca's"}}) {
    if (source.find(mark) != std::string::npos) return name;
  }
  return fmt::format("\"{}\"", Abridge(Printable(source), 80));
}

Status CheckMessages(const nlohmann::ordered_json& messages) {
  if (!messages.is_array() || messages.empty())
    return Invalid("has `messages` that is not a list of turns");
  for (size_t i = 0; i < messages.size(); ++i) {
    const nlohmann::ordered_json& message = messages[i];
    const auto has_text = [&](const char* key) {
      return message.contains(key) && message[key].is_string();
    };
    if (!has_text("role") || !(has_text("content") || message.contains("tool_calls")))
      return Invalid("has a message, number {}, without a `role` and a `content` that are text",
                     i + 1);
  }
  return OkStatus();
}

}  // namespace

StatusOr<ChatFormat> ChatFormat::Create(const std::string& source, const Tokenizer& tokenizer,
                                        nlohmann::ordered_json names) {
  const auto marks = std::ranges::find_if(kFormats, [&](const Marks& format) {
    return source.find(format.start) != std::string::npos;
  });
  if (marks == kFormats.end())
    return Invalid("the chat template is {}, but only ChatML and Llama 3's are supported",
                   NameOfFormat(source));
  ChatFormat format;
  const std::optional<int32_t> start = tokenizer.IdOf(marks->start);
  if (!start || !tokenizer.IdOf(marks->ends[0]))
    return Invalid("the chat template has {} and {}, but the tokenizer lacks them", marks->start,
                   marks->ends[0]);
  format.turn_start_ = *start;
  format.assistant_header_ = marks->assistant;
  for (const char* end : marks->ends) {
    if (const std::optional<int32_t> id = tokenizer.IdOf(end)) format.turn_ends_.push_back(*id);
  }
  StatusOr<Template> parsed = Template::Parse(source);
  HS_RETURN_IF_ERROR(Annotate(parsed.status(), "the chat template cannot be read"));
  format.template_ = *std::move(parsed);
  format.names_ = std::move(names);
  return format;
}

StatusOr<std::string> ChatFormat::Render(const nlohmann::ordered_json& chat, bool prompts) const {
  HS_RETURN_IF_ERROR(CheckMessages(chat["messages"]));
  nlohmann::ordered_json variables = names_;
  variables["messages"] = chat["messages"];
  for (const char* key : {"tools", "documents"})
    variables[key] = chat.value(key, nlohmann::ordered_json());
  variables["add_generation_prompt"] = prompts;
  StatusOr<std::string> text = template_.Render(std::move(variables));
  HS_RETURN_IF_ERROR(Annotate(text.status(), "does not go through the chat template"));
  return text;
}

std::vector<Range> ChatFormat::AssistantTurns(const Tokenizer& tokenizer,
                                              std::span<const int32_t> ids) const {
  std::vector<Range> turns;
  const int64_t size = std::ssize(ids);
  for (int64_t at = 0; at < size;) {
    if (ids[at++] != turn_start_) continue;
    // A turn goes on to its end, so that marks within someone's words begin none.
    const int64_t end = std::ranges::find_first_of(ids.subspan(at), turn_ends_) - ids.begin();
    std::string header;
    while (at < end && header.size() < assistant_header_.size()) {
      header += tokenizer.PieceOf(ids[at++]);
      header.erase(0, header.find_first_not_of(' '));
    }
    if (header.starts_with(assistant_header_)) turns.push_back({at, std::min(size, end + 1)});
    at = end;
  }
  return turns;
}

}  // namespace halfstep::text
