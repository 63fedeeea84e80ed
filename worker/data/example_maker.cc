#include "worker/data/example_maker.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "common/json_text.h"
#include "common/text.h"

namespace halfstep {
namespace {

std::string_view Trimmed(std::string_view line) {
  line.remove_prefix(std::min(line.size(), line.find_first_not_of(" \t\r\n")));
  return line.substr(0, line.find_last_not_of(" \t\r\n") + 1);
}

std::string Or(const std::string& given, const char* fallback) {
  return given.empty() ? fallback : given;
}

}  // namespace

Status ExampleMaker::Make(const Piece& piece) {
  try {
    return form_ == TextForm::kStream      ? FromStream(piece)
           : form_ == TextForm::kJsonLines ? FromJson(piece.text)
                                           : FromPair(piece.text, piece.translation);
  } catch (const std::bad_alloc&) {
    return Invalid("has {}, which there is not the memory to tokenise; split it into several lines",
                   FormatBytes(static_cast<double>(piece.text.size())));
  }
}

Status ExampleMaker::Add(const Piece& piece, TokenBlock& block) {
  tokens_.clear();
  reference_.clear();
  tally_ = {};
  if (form_ == TextForm::kJsonLines && Trimmed(piece.text).empty()) return OkStatus();
  if (const Status status = Make(piece); !status.ok()) {
    const std::string_view sound = std::string_view(piece.text).substr(0, Utf8Prefix(piece.text));
    return InvalidFor(status, "line {} {}", piece.line + std::ranges::count(sound, '\n'),
                      Message(status));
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
  for (size_t i = 0; form_ != TextForm::kStream && i < tokens_.size(); ++i) {
    if (const int32_t id = IdIn(tokens_[i]); codec_.tokenizer.IsAdded(id))
      tally_.added_tokens.insert(id);
  }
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

StatusOr<std::vector<int32_t>> ExampleMaker::Bare(std::string_view text,
                                                  std::span<const int32_t> prefix,
                                                  std::span<const int32_t> suffix,
                                                  text::Place place) {
  std::vector<int32_t> ids;
  HS_RETURN_IF_ERROR(encoder_.Encode(text, ids, place));
  const size_t framed = ids.size();
  codec_.StripFrame(prefix, suffix, ids);
  if (ids.size() < framed) tally_.reread = 1;
  return ids;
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
  return encoder_.Encode(piece.text, tokens_,
                         piece.offset_bytes == 0 ? text::Place::kFirst : text::Place::kContinued);
}

Status ExampleMaker::FromJson(std::string_view line) {
  if (Trimmed(line).starts_with('['))
    return AsUnsupported(Invalid(
        "starts a list, but JSON Lines has an object to a line; convert the file with `jq -c "
        "'.[]'`"));
  if (Trimmed(line) == "{")
    return AsUnsupported(Invalid(
        "starts an object that goes on over several lines, but JSON Lines has one to a line; "
        "convert the file with `jq -c .`"));
  HS_ASSIGN_OR_RETURN(const LineFields::Json object, ParseOrderedJsonObject(line));
  LineFields fields(object, /*has_targets=*/options_.objective != Objective::kMaskedToken);
  const Status made =
      options_.objective == Objective::kNextToken ? FromDocument(fields) : FromTwoTexts(fields);
  // The transformers engine knows more forms of data, but has no other fields than those named.
  const auto lacks = [&](const std::string& name) {
    return !name.empty() && !fields.Has(name) && name.find('+') == std::string::npos;
  };
  if (!made.ok() && (lacks(options_.text_field) || lacks(options_.target_field)))
    return Invalid("{}", Message(made));
  HS_RETURN_IF_ERROR(made);
  for (std::string& name : fields.Unused()) tally_.unused_fields.insert(std::move(name));
  return OkStatus();
}

Status ExampleMaker::FromTwoTexts(LineFields& fields) {
  const bool translates = options_.objective == Objective::kTranslation;
  const bool prompts = translates && !fields.Has("source") && fields.Has("prompt");
  const char* usual = translates ? "source" : "text";
  HS_ASSIGN_OR_RETURN(
      const std::string first,
      fields.Text(Or(options_.text_field, prompts ? "prompt" : usual), "data.text_field"));
  const std::string other = Or(options_.target_field, prompts      ? "completion"
                                                      : translates ? "target"
                                                                   : "text_pair");
  if (!translates && options_.target_field.empty() && !fields.Has(other))
    return FromMaskable(first, "");
  HS_ASSIGN_OR_RETURN(const std::string second, fields.Text(other, "data.target_field"));
  return translates ? FromPair(first, second) : FromMaskable(first, second);
}

Status ExampleMaker::FromDocument(LineFields& fields) {
  const bool named = !options_.text_field.empty();
  if (!named && options_.target_field.empty() && fields.Has("messages")) return FromChat(fields);
  if (!codec_.end)
    return Invalid(
        "needs a token to end with, but the tokenizer names none; set model.config.eos_token_id");
  const std::vector<int32_t> prefix = codec_.Prefix();
  const std::array end = {*codec_.end};
  Append(prefix, kContextMark);
  const bool completes =
      !options_.target_field.empty() ||
      (!named && (fields.Has("completion") || (fields.Has("prompt") && !fields.Has("text"))));
  HS_ASSIGN_OR_RETURN(
      const std::string first,
      fields.Text(Or(options_.text_field, completes ? "prompt" : "text"), "data.text_field"));
  if (completes) {
    HS_ASSIGN_OR_RETURN(const std::string completion,
                        fields.Text(Or(options_.target_field, "completion"), "data.target_field"));
    // A blank answer is a missing value, and would teach the model to say nothing.
    if (Trimmed(completion).empty()) {
      tokens_.clear();
      tally_.reread = 1;
      return OkStatus();
    }
    HS_ASSIGN_OR_RETURN(const std::vector<int32_t> prompt, Bare(first, prefix, {}));
    HS_ASSIGN_OR_RETURN(
        const std::vector<int32_t> answer,
        Bare(completion, {}, end, first.empty() ? text::Place::kFirst : text::Place::kContinued));
    Append(prompt, kContextMark);
    Append(answer, 0);
  } else {
    HS_ASSIGN_OR_RETURN(const std::vector<int32_t> ids, Bare(first, prefix, end));
    if (ids.empty()) tokens_.clear();
    Append(ids, 0);
  }
  Append(end, 0);
  FinishShifted();
  return OkStatus();
}

Status ExampleMaker::FromChat(LineFields& fields) {
  const StatusOr<text::ChatFormat>& format =
      codec_.tool_chat && fields.Has("tools") ? *codec_.tool_chat : codec_.chat;
  if (!format.ok())
    return InvalidFor(format.status(), "has `messages`, but {}", Message(format.status()));
  HS_ASSIGN_OR_RETURN(const text::ChatFormat::Encoded chat,
                      format->Encode(fields.object(), encoder_));
  for (const char* key : {"messages", "tools", "documents"}) {
    if (format->Reads(key)) fields.MarkUsed(key);
  }
  fields.MarkUsed("chat_template_kwargs");
  for (const LineFields::Json& message : fields.object()["messages"]) {
    for (const auto& [key, value] : message.items()) {
      if (key != "content" && !text::IsMark(key) && !format->Reads(key) &&
          LooksLikeContent(key, value))
        tally_.unused_fields.insert("messages." + Abridge(key, 40));
    }
  }
  Append(chat.ids, kContextMark);
  for (const Range& run : chat.learnt) {
    for (int32_t& token : std::span(tokens_).subspan(run.begin, run.size())) token = IdIn(token);
  }
  tally_.chats = 1;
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
    const StatusOr<std::vector<int32_t>> ids = Bare(text, codec_.Prefix(), suffix);
    if (!ids.ok())
      return marks == 0 ? Invalid("has a translation that {}", Message(ids.status()))
                        : ids.status();
    Append(codec_.Prefix(), marks);
    Append(*ids, marks);
    const int64_t end = first + options_.sequence_length - std::ssize(suffix);
    if (std::ssize(tokens_) > end && (!options_.cuts_pairs || end <= first)) {
      tokens_.clear();
      tally_ = {.too_long = 1, .reread = tally_.reread};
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
  HS_ASSIGN_OR_RETURN(texts[0], Bare(first, codec_.Prefix(), codec_.Suffix()));
  HS_ASSIGN_OR_RETURN(texts[1], Bare(second, codec_.Prefix(), codec_.Suffix()));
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
