#include "worker/tokenizer/chat_format.h"

#include <absl/strings/ascii.h>

#include <algorithm>

#include "common/text.h"
#include "worker/tokenizer/chat_messages.h"
#include "worker/tokenizer/token_places.h"

namespace halfstep::text {
namespace {

// Takes the place of a message's words. No real ones begin or end as it does.
constexpr std::string_view kProbe = "\x01probe\x02";

ChatJson Turn(const char* role, std::string_view content) {
  return {{"role", role}, {"content", content}};
}

// The added tokens in a text, but for those of white space.
StatusOr<std::vector<int32_t>> MarksIn(std::string_view text, Encoder& encoder) {
  std::vector<int32_t> ids;
  HS_RETURN_IF_ERROR(encoder.Encode(RepairUtf8(text), ids, Place::kContinued));
  const Tokenizer& tokenizer = encoder.tokenizer();
  std::erase_if(ids, [&](int32_t id) { return !tokenizer.IsAdded(id) || tokenizer.IsBlank(id); });
  return ids;
}

// The place of the first token from `at` on that is not white space, if that is an added one.
std::optional<int64_t> MarkAt(const Tokenizer& tokenizer, std::span<const int32_t> ids,
                              int64_t at) {
  while (at < std::ssize(ids) && tokenizer.IsBlank(ids[at])) ++at;
  return at < std::ssize(ids) && tokenizer.IsAdded(ids[at]) ? std::optional(at) : std::nullopt;
}

}  // namespace

StatusOr<ChatFormat> ChatFormat::Create(const std::string& source, const Tokenizer& tokenizer,
                                        ChatJson names) {
  StatusOr<Template> parsed = Template::Parse(source);
  HS_RETURN_IF_ERROR(Annotate(AsUnsupported(parsed.status()), "the chat template cannot be read"));
  ChatFormat format;
  format.source_ = source;
  format.template_ = *std::move(parsed);
  format.names_ = std::move(names);
  HS_RETURN_IF_ERROR(format.FindTurnEnds(tokenizer));
  return format;
}

Status ChatFormat::FindTurnEnds(const Tokenizer& tokenizer) {
  Encoder encoder(tokenizer);
  // The texts before and after the probe.
  const auto around =
      [&](std::initializer_list<ChatJson> turns) -> StatusOr<std::pair<std::string, std::string>> {
    const StatusOr<Rendered> chat = Render({{"messages", ChatJson(std::vector(turns))}});
    if (!chat.ok()) return InvalidFor(chat.status(), "a plain chat {}", Message(chat.status()));
    const std::string& text = chat->output.text;
    const size_t at = text.find(kProbe);
    if (at == std::string::npos) return std::pair(text, "");
    return std::pair(text.substr(0, at), text.substr(at + kProbe.size()));
  };
  HS_ASSIGN_OR_RETURN(const auto user, around({Turn("user", kProbe)}));
  HS_ASSIGN_OR_RETURN(const std::vector<int32_t> before_user, MarksIn(user.first, encoder));
  HS_ASSIGN_OR_RETURN(const std::vector<int32_t> after_user, MarksIn(user.second, encoder));
  turn_starts_ = {before_user.begin(), before_user.end()};
  for (const int32_t id : after_user) turn_starts_.erase(id);

  const ChatJson question = Turn("user", "a");
  HS_ASSIGN_OR_RETURN(const auto last, around({question, Turn("assistant", kProbe)}));
  const auto earlier = around({question, Turn("assistant", kProbe), question});
  for (const std::string& text : {last.second, earlier.ok() ? earlier->second : ""}) {
    std::vector<int32_t> ids;
    HS_RETURN_IF_ERROR(encoder.Encode(text, ids, Place::kContinued));
    const std::optional<int64_t> mark = MarkAt(tokenizer, ids, 0);
    if (mark && text == last.second) turn_starts_.erase(ids[*mark]);
    if (mark && !turn_starts_.contains(ids[*mark]) &&
        std::ranges::count(turn_ends_, ids[*mark]) == 0)
      turn_ends_.push_back(ids[*mark]);
  }
  const std::string ending(absl::StripAsciiWhitespace(last.second));
  if (!turn_ends_.empty() || !ending.starts_with('<')) return OkStatus();
  return Invalid(
      "the chat template ends a turn with {}, but the tokenizer lacks that token; add it to the "
      "tokenizer, or use the template's own",
      Abridge(ending, 60));
}

StatusOr<ChatJson> ChatFormat::VariablesFor(const ChatJson& chat, bool prompts) const {
  ChatJson variables = names_;
  if (const ChatJson more = chat.value("chat_template_kwargs", ChatJson()); !more.is_null()) {
    if (!more.is_object()) return Invalid("has `chat_template_kwargs` that is not an object");
    variables.update(more);
  }
  HS_ASSIGN_OR_RETURN(variables["messages"], ReadMessages(chat["messages"]));
  for (const char* key : {"tools", "documents"}) {
    if (const ChatJson given = chat.value(key, ChatJson()); !given.is_null())
      variables[key] = given;
    if (variables[key].is_string())
      return AsUnsupported(
          Invalid("has `{}` as text, but a template takes a list; parse the JSON in it", key));
  }
  variables["add_generation_prompt"] = prompts;
  return StatusOr<ChatJson>(absl::in_place, std::move(variables));
}

StatusOr<Template::Output> ChatFormat::Run(const ChatJson& variables) const {
  StatusOr<Template::Output> output = template_.Render(variables);
  HS_RETURN_IF_ERROR(
      Annotate(AsUnsupported(output.status()), "does not go through the chat template"));
  return output;
}

StatusOr<std::string> ChatFormat::Prompt(const ChatJson& chat) const {
  HS_ASSIGN_OR_RETURN(const ChatJson variables, VariablesFor(chat, /*prompts=*/true));
  HS_ASSIGN_OR_RETURN(Template::Output output, Run(variables));
  return std::move(output.text);
}

// Data in OpenAI's form has a call's arguments as a string, and null for the words beside a call.
// Templates differ in what they take, so each form is tried.
StatusOr<ChatFormat::Rendered> ChatFormat::Render(const ChatJson& chat) const {
  HS_ASSIGN_OR_RETURN(ChatJson variables, VariablesFor(chat, /*prompts=*/false));
  const auto has_no_words = [](const ChatJson& message) {
    return message.value("content", ChatJson()).is_null();
  };
  const auto render = [&](ChatJson given) -> StatusOr<Rendered> {
    StatusOr<Template::Output> output = Run(given);
    if (std::ranges::any_of(given["messages"], has_no_words)) {
      ChatJson filled = given;
      for (ChatJson& message : filled["messages"]) {
        if (has_no_words(message)) message["content"] = "";
      }
      StatusOr<Template::Output> other = Run(filled);
      const auto nones = [](const std::string& text) {
        int64_t count = 0;
        for (size_t at = 0; (at = text.find("None", at)) != std::string::npos; ++at) ++count;
        return count;
      };
      if (other.ok() && (!output.ok() || nones(other->text) < nones(output->text)))
        return Rendered{std::move(filled), *std::move(other)};
    }
    HS_RETURN_IF_ERROR(output.status());
    return Rendered{std::move(given), *std::move(output)};
  };
  if (std::ranges::any_of(variables["messages"], &HasToolCalls)) {
    ChatJson parsed = variables;
    if (ParseToolArguments(parsed["messages"])) {
      if (StatusOr<Rendered> rendered = render(std::move(parsed)); rendered.ok()) return rendered;
    }
  }
  return render(std::move(variables));
}

Status ChatFormat::CheckNothingIsDropped(const Rendered& chat) const {
  const ChatJson& messages = chat.variables["messages"];
  // Whether the text is the same when the message is another.
  const auto is_dropped = [&](size_t index, const ChatJson& other) {
    ChatJson variables = chat.variables;
    variables["messages"][index] = other;
    const StatusOr<Template::Output> output = Run(variables);
    return output.ok() && output->text == chat.output.text;
  };
  for (size_t i = 0, searched = 0; i < messages.size(); ++i) {
    ChatJson other = messages[i];
    if (HasToolCalls(other)) {
      other["tool_calls"] =
          ChatJson::array({{{"function", {{"name", kProbe}, {"arguments", ChatJson::object()}}},
                            {"name", kProbe},
                            {"arguments", ChatJson::object()}}});
      if (!is_dropped(i, other)) continue;
      return Invalid(
          "has a message, number {}, with `tool_calls`, which this chat template leaves out; use a "
          "template that writes them, or write each call into `content`",
          i + 1);
    }
    const std::string words(absl::StripAsciiWhitespace(other["content"].get<std::string>()));
    const size_t found = chat.output.text.find(words, searched);
    searched = found == std::string::npos ? searched : found;
    other["content"] = kProbe;
    if (found == std::string::npos && is_dropped(i, other))
      return Invalid(
          "has a message, number {}, of the role \"{}\", which this chat template leaves out",
          i + 1, Abridge(other["role"].get<std::string>(), 40));
  }
  return OkStatus();
}

StatusOr<std::optional<Range>> ChatFormat::FindTurn(const Rendered& chat, size_t message,
                                                    Encoder& encoder) const {
  ChatJson variables = chat.variables;
  variables["messages"][message] = Turn("assistant", kProbe);
  HS_ASSIGN_OR_RETURN(const Template::Output probed, Run(variables));
  const std::string_view text = chat.output.text;
  const std::string_view other = probed.text;
  if (text == other) return std::nullopt;
  const int64_t head = std::ranges::mismatch(text, other).in1 - text.begin();
  const int64_t tail =
      std::mismatch(text.rbegin(), text.rend() - head, other.rbegin(), other.rend() - head).first -
      text.rbegin();
  // A tool call may have a header and an end token of its own. Any more marks would be other
  // turns'.
  HS_ASSIGN_OR_RETURN(const std::vector<int32_t> marks,
                      MarksIn(other.substr(head, std::ssize(other) - tail - head), encoder));
  const auto is_turn_mark = [&](int32_t id) {
    return turn_starts_.contains(id) || std::ranges::count(turn_ends_, id) > 0;
  };
  if (std::ranges::count_if(marks, is_turn_mark) > 1)
    return Invalid(
        "has a message, number {}, that changes how the chat template writes other turns, so its "
        "own cannot be found; mark what is to be learnt in the template with {{% generation %}}",
        message + 1);
  return Range{head, std::ssize(text) - tail};
}

StatusOr<std::vector<Range>> ChatFormat::FindLearntBytes(const Rendered& chat,
                                                         Encoder& encoder) const {
  const bool marked = template_.marks_generation();
  std::vector<Range> learnt = chat.output.generated;
  const ChatJson& messages = chat.variables["messages"];
  for (size_t i = 0; i < messages.size(); ++i) {
    if (messages[i]["role"] != "assistant" || IsLearnt(messages[i]) == marked) continue;
    HS_ASSIGN_OR_RETURN(const std::optional<Range> turn, FindTurn(chat, i, encoder));
    if (turn && !marked) learnt.push_back(*turn);
    if (!turn || !marked) continue;
    std::erase_if(learnt, [&](const Range& block) {
      return block.begin <= turn->end && block.end >= turn->begin;
    });
  }
  std::ranges::sort(learnt, {}, &Range::begin);
  return learnt;
}

StatusOr<ChatFormat::Encoded> ChatFormat::Encode(const ChatJson& chat, Encoder& encoder) const {
  HS_ASSIGN_OR_RETURN(const Rendered rendered, Render(chat));
  HS_RETURN_IF_ERROR(CheckNothingIsDropped(rendered));
  HS_ASSIGN_OR_RETURN(const std::vector<Range> learnt, FindLearntBytes(rendered, encoder));
  Encoded encoded;
  HS_RETURN_IF_ERROR(encoder.Encode(rendered.output.text, encoded.ids));
  const std::vector<int32_t>& ids = encoded.ids;
  const Tokenizer& tokenizer = encoder.tokenizer();
  TokenPlaces places(encoder, rendered.output.text, ids);
  for (const Range& bytes : learnt) {
    HS_ASSIGN_OR_RETURN(TokenPlaces::Cover cover, places.Find(bytes));
    // Bytes that end within an added token have reached the end token of a tool call.
    const bool has_end = cover.overruns && tokenizer.IsAdded(ids[cover.tokens.end - 1]);
    if (const std::optional<int64_t> end = MarkAt(tokenizer, ids, cover.tokens.end);
        end && !has_end && !template_.marks_generation() && !turn_starts_.contains(ids[*end]))
      cover.tokens.end = *end + 1;
    encoded.learnt.push_back(cover.tokens);
  }
  return encoded;
}

}  // namespace halfstep::text
