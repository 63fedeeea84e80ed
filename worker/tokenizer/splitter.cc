// What tokenizer.json calls pre-tokenizers: they cut text into words, which no token crosses.

#include <nlohmann/json.hpp>

#include <map>
#include <utility>

#include "worker/tokenizer/pattern.h"
#include "worker/tokenizer/stages.h"
#include "worker/tokenizer/unicode.h"

namespace halfstep::text {
namespace {

// GPT-2's.
constexpr const char* kByteLevelWords =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr const char* kPunctuation = R"([\p{P}!-/:-@\[-`{-~])";
constexpr const char* kWordsOrSigns =
    R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}]+|[^\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}\s]+)";

// Whether a run stays in one word with the run before it, by which of the two are matches.
using Joins = bool (*)(bool before, bool own);

StatusOr<Splitter> SplitAt(const StatusOr<Pattern>& pattern, const std::string& behavior,
                           bool inverts = false) {
  HS_RETURN_IF_ERROR(pattern.status());
  const Joins never = [](bool /*before*/, bool /*own*/) { return false; };
  const std::map<std::string, Joins> rules = {
      {"Removed", never},
      {"Isolated", never},
      {"Contiguous", [](bool before, bool own) { return before == own; }},
      {"MergedWithPrevious", [](bool before, bool own) { return !before && own; }},
      {"MergedWithNext", [](bool before, bool own) { return before && !own; }}};
  if (!rules.contains(behavior)) return Unsupported("pre_tokenizer's behavior", behavior);
  return [pattern = *pattern, joins = rules.at(behavior), removes = behavior == "Removed", inverts](
             std::string_view text, Place /*place*/, WordSink sink) {
    std::string_view word;
    bool before = false;
    HS_RETURN_IF_ERROR(pattern.Cut(text, [&](std::string_view run, bool matches) {
      const bool own = matches != inverts;
      if (joins(std::exchange(before, own), own) && !word.empty()) {
        word = {word.data(), word.size() + run.size()};
        return OkStatus();
      }
      const std::string_view ended = std::exchange(word, removes && own ? std::string_view() : run);
      return ended.empty() ? OkStatus() : sink(ended);
    }));
    return word.empty() ? OkStatus() : sink(word);
  };
}

Status PutSpaceFirst(std::string_view text, Place place, WordSink sink) {
  return place == Place::kContinued || text.starts_with(' ') ? sink(text)
                                                             : sink(" " + std::string(text));
}

Splitter MarkSpaces(const nlohmann::json& json) {
  const std::string scheme =
      json.value("add_prefix_space", true) ? json.value("prepend_scheme", "always") : "never";
  return [mark = json.at("replacement").get<std::string>(), scheme](std::string_view text,
                                                                    Place place, WordSink sink) {
    const bool prepends = scheme == "always" ? place != Place::kContinued
                                             : scheme == "first" && place == Place::kFirst;
    std::string marked = prepends && !text.starts_with(' ') && !text.starts_with(mark) ? mark : "";
    for (const char& letter : text)
      marked += letter == ' ' ? std::string_view(mark) : std::string_view(&letter, 1);
    return sink(marked);
  };
}

}  // namespace

Status ReadSplitters(const nlohmann::json& json, Splitters& splitters) {
  if (json.is_null()) return OkStatus();
  const std::string type = json.at("type");
  if (splitters.byte_level) return Unsupported("pre_tokenizer", type + " after ByteLevel");
  const auto add = [&](const StatusOr<Pattern>& pattern, const std::string& behavior,
                       bool inverts = false) {
    HS_ASSIGN_OR_RETURN(splitters.stages.emplace_back(), SplitAt(pattern, behavior, inverts));
    return OkStatus();
  };
  if (type == "Split")
    return add(Pattern::Read(json.at("pattern")), json.at("behavior"), json.value("invert", false));
  if (type == "Digits")
    return add(Pattern::Compile(R"(\p{N})"),
               json.value("individual_digits", false) ? "Isolated" : "Contiguous");
  if (type == "Punctuation")
    return add(Pattern::Compile(kPunctuation), json.value("behavior", "Isolated"));
  if (type == "Whitespace")
    return add(Pattern::Compile(kWordsOrSigns), "Removed", /*inverts=*/true);
  if (type == "WhitespaceSplit" || type == "BertPreTokenizer") {
    HS_RETURN_IF_ERROR(add(Pattern::Compile(R"(\s+)"), "Removed"));
    return type == "WhitespaceSplit" ? OkStatus() : add(Pattern::Compile(kPunctuation), "Isolated");
  }
  if (type == "Metaspace") {
    splitters.stages.push_back(MarkSpaces(json));
    return json.value("split", true)
               ? add(Pattern::Literal(json.at("replacement").get<std::string>()), "MergedWithNext")
               : OkStatus();
  }
  if (type == "ByteLevel") {
    splitters.byte_level = true;
    if (json.value("add_prefix_space", true)) splitters.stages.emplace_back(&PutSpaceFirst);
    return json.value("use_regex", true) ? add(Pattern::Compile(kByteLevelWords), "Isolated")
                                         : OkStatus();
  }
  if (type != "Sequence") return Unsupported("pre_tokenizer", type);
  for (const nlohmann::json& part : json.at("pretokenizers"))
    HS_RETURN_IF_ERROR(ReadSplitters(part, splitters));
  return OkStatus();
}

std::string BytesOfToken(std::string_view token) {
  // Bytes that Latin-1 prints stand for themselves. The others are, in order, U+0100 and up.
  const auto prints = [](int32_t byte) {
    return (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte < 0x100 && byte != 0xad);
  };
  static const std::string kOthers = [&] {
    std::string others;
    for (int32_t byte = 0; byte < 0x100; ++byte) {
      if (!prints(byte)) others += static_cast<char>(byte);
    }
    return others;
  }();
  std::string bytes;
  for (size_t at = 0; at < token.size(); at += LengthOfCharacter(token[at])) {
    const int32_t code = FirstCharacter(token.substr(at));
    if (!prints(code) && (code < 0x100 || code - 0x100 >= std::ssize(kOthers)))
      return std::string(token);
    bytes += code < 0x100 ? static_cast<char>(code) : kOthers[code - 0x100];
  }
  return bytes;
}

}  // namespace halfstep::text
