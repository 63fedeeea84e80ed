#include "worker/text/codec.h"

#include <algorithm>

#include "common/checksum.h"
#include "common/json_text.h"

namespace halfstep::text {
namespace {

using Json = nlohmann::json;

StatusOr<Json> ReadSettings(const Companions& files, const std::string& name) {
  if (!files.contains(name)) return StatusOr<Json>(absl::in_place, Json::object());
  StatusOr<Json> json = ParseJsonObject(files.at(name));
  if (!json.ok()) return Invalid("{} {}", name, Message(json.status()));
  return json;
}

// A config has none, one, or a list.
std::vector<int32_t> IdsUnder(const Json& config, const char* key) {
  std::vector<int32_t> ids;
  for (const Json& id : config.value(key, Json())) {
    if (id.is_number_integer() && id >= 0 && id <= INT32_MAX) ids.push_back(id);
  }
  return ids;
}

// eos_token and its like, which are text or else objects with a `content`.
nlohmann::ordered_json NamedTokens(const Json& older, const Json& newer) {
  nlohmann::ordered_json names = nlohmann::ordered_json::object();
  for (const Json* settings : {&older, &newer}) {
    for (const auto& [key, token] : settings->items()) {
      const Json content = token.is_object() ? token.value("content", Json()) : token;
      if (key.ends_with("_token") && content.is_string()) names[key] = content.get<std::string>();
    }
  }
  return names;
}

std::string TemplateSource(const Companions& files, const Json& settings) {
  if (files.contains("chat_template.jinja")) return files.at("chat_template.jinja");
  const Json given = settings.value("chat_template", Json());
  for (const Json& one : given) {
    const Json source = one.is_object() && one.value("name", Json()) == "default"
                            ? one.value("template", Json())
                            : one;
    if (source.is_string()) return source;
  }
  return "";
}

}  // namespace

StatusOr<Codec> Codec::Create(const Companions& files, const nlohmann::json& config) {
  const auto tokenizer_file = files.find("tokenizer.json");
  StatusOr<Tokenizer> tokenizer =
      tokenizer_file == files.end() ? Tokenizer::Bytes() : Tokenizer::Parse(tokenizer_file->second);
  HS_RETURN_IF_ERROR(Annotate(tokenizer.status(), "tokenizer.json"));
  HS_ASSIGN_OR_RETURN(const Json settings, ReadSettings(files, "tokenizer_config.json"));
  HS_ASSIGN_OR_RETURN(const Json older_settings, ReadSettings(files, "special_tokens_map.json"));
  HS_ASSIGN_OR_RETURN(const Json generation, ReadSettings(files, "generation_config.json"));
  const nlohmann::ordered_json names = NamedTokens(older_settings, settings);

  Codec codec{.tokenizer = *std::move(tokenizer)};
  const auto first_of = [&](std::initializer_list<std::string> tokens) -> std::optional<int32_t> {
    for (const std::string& token : tokens) {
      if (const std::optional<int32_t> id = codec.tokenizer.IdOf(token)) return id;
    }
    return std::nullopt;
  };
  // A config's id may be only its architecture's default, so it counts if the tokenizer agrees.
  codec.stops = IdsUnder(config, "eos_token_id");
  std::erase_if(codec.stops, [&](int32_t id) {
    return !codec.tokenizer.is_bytes() && !codec.tokenizer.IsSpecial(id);
  });
  codec.end = first_of({names.value("eos_token", "")});
  if (!codec.end && !codec.stops.empty()) codec.end = codec.stops.front();
  if (!codec.end) codec.end = first_of({"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"});
  if (codec.end) codec.stops.push_back(*codec.end);
  if (!codec.end && codec.tokenizer.is_bytes()) codec.end = '\n';
  std::ranges::copy(IdsUnder(generation, "eos_token_id"), std::back_inserter(codec.stops));
  // No text has the byte 255.
  codec.mask = codec.tokenizer.is_bytes()
                   ? 255
                   : first_of({names.value("mask_token", ""), "[MASK]", "<mask>"});
  if (const std::vector<int32_t> start = IdsUnder(config, "decoder_start_token_id"); !start.empty())
    codec.decoder_start = start.front();

  const std::string source = TemplateSource(files, settings);
  if (!source.empty()) codec.chat = ChatFormat::Create(source, codec.tokenizer, names);
  Checksum checksum;
  if (tokenizer_file != files.end()) checksum.Add(std::as_bytes(std::span(tokenizer_file->second)));
  const std::string rest = fmt::format("{} {} {}", codec.end.value_or(-1), names.dump(), source);
  checksum.Add(std::as_bytes(std::span(rest)));
  codec.fingerprint = checksum.Hex();
  return codec;
}

std::vector<int32_t> Codec::Prefix() const {
  std::vector<int32_t> ids;
  for (auto slot = tokenizer.single_frame().begin(); slot->id >= 0; ++slot) ids.push_back(slot->id);
  return ids;
}

std::vector<int32_t> Codec::Suffix() const {
  std::vector<int32_t> ids;
  for (auto slot = tokenizer.single_frame().rbegin(); slot->id >= 0; ++slot)
    ids.insert(ids.begin(), slot->id);
  return ids;
}

std::vector<int32_t> Codec::SentenceSuffix() const {
  std::vector<int32_t> ids = Suffix();
  if (ids.empty() && end) ids.push_back(*end);
  return ids;
}

}  // namespace halfstep::text
