#include "worker/data/example_maker.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "common/json_text.h"
#include "common/text.h"

namespace halfstep {
namespace {

using Json = nlohmann::ordered_json;

std::string_view Trimmed(std::string_view line) {
  line.remove_prefix(std::min(line.size(), line.find_first_not_of(" \t\r\n")));
  return line.substr(0, line.find_last_not_of(" \t\r\n") + 1);
}

// Null if it is missing or null.
const Json* FieldOf(const Json& object, const std::string& name) {
  if (!object.is_object()) return nullptr;
  if (const auto field = object.find(name); field != object.end())
    return field->is_null() ? nullptr : &*field;
  const size_t dot = name.find('.');
  const Json* inner = dot == std::string::npos ? nullptr : FieldOf(object, name.substr(0, dot));
  return inner == nullptr ? nullptr : FieldOf(*inner, name.substr(dot + 1));
}

// `setting` is the key that names another field, if there is one.
StatusOr<std::string_view> TextOf(const Json& object, const std::string& name,
                                  std::string_view setting) {
  const Json* field = FieldOf(object, name);
  if (field != nullptr && field->is_string()) return field->get_ref<const std::string&>();
  if (field != nullptr)
    return Invalid("has a `{}` that is a JSON {}, but must be text", name, field->type_name());
  std::vector<std::string> names;
  for (const auto& [key, value] : object.items()) {
    if (!value.is_null()) names.push_back(key);
  }
  return Invalid("has no `{}`, only {{{}}}{}", name,
                 Abridge(fmt::format("{}", fmt::join(names, ", ")), 200),
                 setting.empty() ? "" : fmt::format("; set {}", setting));
}

std::string Or(const std::string& given, const char* fallback) {
  return given.empty() ? fallback : given;
}

}  // namespace

Status ExampleMaker::Add(const Piece& piece, TokenBlock& block) {
  tokens_.clear();
  reference_.clear();
  tally_ = {};
  if (form_ == TextForm::kJsonLines && Trimmed(piece.text).empty()) return OkStatus();
  const Status status = form_ == TextForm::kStream      ? FromStream(piece)
                        : form_ == TextForm::kJsonLines ? FromJson(piece.text)
                                                        : FromPair(piece.text, piece.translation);
  if (!status.ok()) {
    const std::string_view sound = std::string_view(piece.text).substr(0, Utf8Prefix(piece.text));
    return Invalid("line {} {}", piece.line + std::ranges::count(sound, '\n'), Message(status));
  }
  const auto outside = std::ranges::find_if(
      tokens_, [&](int32_t token) { return IdIn(token) >= options_.vocabulary; });
  if (outside != tokens_.end()) {
    int64_t line = piece.line;
    for (auto token = tokens_.begin(); form_ == TextForm::kStream && token != outside; ++token)
      line += std::ranges::count(codec_.tokenizer.PieceOf(*token), '\n');
    return Invalid(
        "line {} has the token id {} (\"{}\"), but the model has only {} tokens; use its own "
        "tokenizer, or set model.config.vocab_size to {}",
        line, IdIn(*outside), Printable(codec_.tokenizer.PieceOf(IdIn(*outside))),
        options_.vocabulary, codec_.tokenizer.size());
  }
  if (tokens_.empty() && tally_.too_long == 0 && form_ != TextForm::kStream) ++tally_.empty;
  block.tally.Add(tally_);
  if (tokens_.empty()) return OkStatus();
  block.records.push_back({std::ssize(block.words), piece.offset_bytes, piece.line,
                           static_cast<int32_t>(tokens_.size()),
                           static_cast<int32_t>(std::ranges::count(tokens_, false, &IsContext)),
                           std::ssize(reference_)});
  block.words.insert(block.words.end(), tokens_.begin(), tokens_.end());
  const size_t end = block.words.size();
  block.words.resize(end + CeilDiv(std::ssize(reference_), sizeof(int32_t)));
  std::memcpy(block.words.data() + end, reference_.data(), reference_.size());
  return OkStatus();
}

Status ExampleMaker::Encode(std::string_view text, int32_t marks, text::Place place) {
  const size_t first = tokens_.size();
  HS_RETURN_IF_ERROR(encoder_.Encode(text, tokens_, place));
  for (int32_t& token : std::span(tokens_).subspan(first)) token |= marks;
  return OkStatus();
}

void ExampleMaker::Append(std::span<const int32_t> ids, int32_t marks) {
  for (const int32_t id : ids) tokens_.push_back(id | marks);
}

void ExampleMaker::NoteCut(int64_t tokens) {
  if (tokens <= 0) return;
  tally_.cut = 1;
  tally_.cut_tokens += tokens;
}

Status ExampleMaker::FromStream(const Piece& piece) {
  return Encode(piece.text, 0,
                piece.offset_bytes == 0 ? text::Place::kFirst : text::Place::kContinued);
}

Status ExampleMaker::FromJson(std::string_view line) {
  if (line.starts_with(kByteOrderMark))
    line.remove_prefix(kByteOrderMark.size());  // As when files were joined.
  if (Trimmed(line).starts_with('['))
    return Invalid(
        "starts a list, but JSON Lines has an object to a line; convert the file with `jq -c "
        "'.[]'`");
  HS_ASSIGN_OR_RETURN(const Json object, ParseOrderedJsonObject(line));
  if (options_.objective == Objective::kNextToken) return FromDocument(object);
  const bool translates = options_.objective == Objective::kTranslation;
  const bool prompts =
      translates && FieldOf(object, "source") == nullptr && FieldOf(object, "prompt") != nullptr;
  HS_ASSIGN_OR_RETURN(const std::string_view first,
                      TextOf(object,
                             Or(options_.text_field, prompts      ? "prompt"
                                                     : translates ? "source"
                                                                  : "text"),
                             "data.text_field"));
  const std::string other = Or(options_.target_field, prompts      ? "completion"
                                                      : translates ? "target"
                                                                   : "text_pair");
  if (!translates && options_.target_field.empty() && FieldOf(object, other) == nullptr)
    return FromMaskable(first, "");
  HS_ASSIGN_OR_RETURN(const std::string_view second, TextOf(object, other, "data.target_field"));
  return translates ? FromPair(first, second) : FromMaskable(first, second);
}

Status ExampleMaker::FromDocument(const Json& object) {
  const bool named = !options_.text_field.empty();
  if (!named && options_.target_field.empty() && FieldOf(object, "messages") != nullptr)
    return FromChat(object);
  if (!codec_.end)
    return Invalid(
        "needs a token to end with, but the tokenizer names none; set model.config.eos_token_id");
  Append(codec_.Prefix(), kContextMark);
  const bool completes =
      !options_.target_field.empty() ||
      (!named && (FieldOf(object, "completion") != nullptr ||
                  (FieldOf(object, "prompt") != nullptr && FieldOf(object, "text") == nullptr)));
  if (completes) {
    HS_ASSIGN_OR_RETURN(const std::string_view prompt,
                        TextOf(object, Or(options_.text_field, "prompt"), "data.text_field"));
    HS_ASSIGN_OR_RETURN(
        const std::string_view completion,
        TextOf(object, Or(options_.target_field, "completion"), "data.target_field"));
    HS_RETURN_IF_ERROR(Encode(prompt, kContextMark));
    HS_RETURN_IF_ERROR(
        Encode(completion, 0, prompt.empty() ? text::Place::kFirst : text::Place::kContinued));
  } else {
    HS_ASSIGN_OR_RETURN(const std::string_view text,
                        TextOf(object, Or(options_.text_field, "text"), "data.text_field"));
    if (text.empty()) tokens_.clear();
    HS_RETURN_IF_ERROR(Encode(text, 0));
  }
  tokens_.push_back(*codec_.end);
  FinishShifted();
  return OkStatus();
}

Status ExampleMaker::FromChat(const Json& object) {
  if (!codec_.chat.ok()) return Invalid("has `messages`, but {}", Message(codec_.chat.status()));
  HS_ASSIGN_OR_RETURN(const std::string text, codec_.chat->Render(object, /*prompts=*/false));
  HS_RETURN_IF_ERROR(Encode(text, 0));
  const std::vector<Range> turns = codec_.chat->AssistantTurns(codec_.tokenizer, tokens_);
  for (int32_t& token : tokens_) token |= kContextMark;
  for (const Range& turn : turns) {
    for (int32_t& token : std::span(tokens_).subspan(turn.begin, turn.size())) token = IdIn(token);
  }
  FinishShifted();
  return OkStatus();
}

void ExampleMaker::FinishShifted() {
  if (!tokens_.empty()) tokens_[0] |= kContextMark;
  // What follows the last target teaches nothing.
  const auto trim = [&] {
    while (!tokens_.empty() && IsContext(tokens_.back())) tokens_.pop_back();
  };
  trim();
  const int64_t excess = std::ssize(tokens_) - (options_.sequence_length + 1);
  if (excess <= 0) return;
  tokens_.resize(options_.sequence_length + 1);
  trim();
  tokens_.empty() ? void(++tally_.too_long) : NoteCut(excess);
}

Status ExampleMaker::FromPair(std::string_view source, std::string_view target) {
  if (Trimmed(source).empty() || Trimmed(target).empty()) return OkStatus();
  const std::vector<int32_t> suffix = codec_.SentenceSuffix();
  if (suffix.empty())
    return Invalid(
        "needs a token to end with, but the tokenizer names none; set model.config.eos_token_id");
  for (const auto& [text, marks] :
       {std::pair(Trimmed(source), kContextMark), {Trimmed(target), 0}}) {
    const int64_t first = std::ssize(tokens_);
    Append(codec_.Prefix(), marks);
    if (const Status status = Encode(text, marks); !status.ok())
      return marks == 0 ? Invalid("has a translation that {}", Message(status)) : status;
    const int64_t end = first + options_.sequence_length - std::ssize(suffix);
    if (std::ssize(tokens_) > end && (!options_.cuts_pairs || end <= first)) {
      tokens_.clear();
      tally_ = {.too_long = 1};
      return OkStatus();
    }
    NoteCut(std::ssize(tokens_) - end);
    tokens_.resize(std::min(std::ssize(tokens_), end));
    Append(suffix, marks);
  }
  if (options_.keeps_references) reference_ = Trimmed(target);
  return OkStatus();
}

Status ExampleMaker::FromMaskable(std::string_view first, std::string_view second) {
  using Slot = text::Tokenizer::Slot;
  std::array<std::vector<int32_t>, 2> texts;
  HS_RETURN_IF_ERROR(encoder_.Encode(first, texts[0]));
  HS_RETURN_IF_ERROR(encoder_.Encode(second, texts[1]));
  if (texts[0].empty() && texts[1].empty()) return OkStatus();
  const text::Tokenizer::Frame& frame =
      second.empty() ? codec_.tokenizer.single_frame() : codec_.tokenizer.pair_frame();
  const int64_t room = options_.sequence_length -
                       std::ranges::count_if(frame, [](const Slot& slot) { return slot.id >= 0; });
  if (room <= 0) {
    ++tally_.too_long;
    return OkStatus();
  }
  for (; std::ssize(texts[0]) + std::ssize(texts[1]) > room; NoteCut(1))
    texts[texts[0].size() > texts[1].size() ? 0 : 1].pop_back();
  for (const Slot& slot : frame) {
    const int32_t type = slot.type == 1 && options_.token_types > 1 ? kSecondTypeMark : 0;
    if (slot.id >= 0) tokens_.push_back(slot.id | type | kContextMark);
    if (slot.id < 0) Append(texts[slot.id == Slot::kFirstText ? 0 : 1], type);
  }
  if (std::ranges::all_of(tokens_, &IsContext)) tokens_.clear();
  return OkStatus();
}

}  // namespace halfstep
