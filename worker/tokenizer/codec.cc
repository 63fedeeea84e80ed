#include "worker/tokenizer/codec.h"

#include <algorithm>

#include "common/checksum.h"
#include "common/json_text.h"

namespace halfstep::text {
namespace {

using Json = nlohmann::json;

// A config has none, one, or a list.
std::vector<int32_t> IdsUnder(const Json& config, const char* key) {
  std::vector<int32_t> ids;
  for (const Json& id : config.value(key, Json())) {
    if (id.is_number_integer() && id >= 0 && id <= INT32_MAX) ids.push_back(id);
  }
  return ids;
}

Status ReadTokenizer(const Companions& files, const Json& settings, Codec& codec) {
  if (!files.contains("tokenizer.json")) return OkStatus();
  StatusOr<Json> json = ParseJsonObject(files.at("tokenizer.json"));
  if (!json.ok()) return Invalid("tokenizer.json: it {}", Message(json.status()));
  HS_ASSIGN_OR_RETURN(codec.amended, ApplyTokenizerSettings(settings, *json));
  StatusOr<Tokenizer> tokenizer = Tokenizer::FromJson(*json);
  HS_RETURN_IF_ERROR(Annotate(tokenizer.status(), "tokenizer.json"));
  codec.tokenizer = *std::move(tokenizer);
  return OkStatus();
}

// Empty if there is no template of this name. One that has no name is called "default".
std::string TemplateSource(const Companions& files, const Json& settings, const std::string& name) {
  const auto file = files.find("chat_template.jinja");
  const Json given =
      file != files.end() ? Json(file->second) : settings.value("chat_template", Json());
  if (given.is_string()) return name == "default" ? given.get<std::string>() : "";
  for (const auto& [key, one] : given.items()) {
    const bool named = one.is_object() ? one.value("name", Json()) == name : key == name;
    const Json source = one.is_object() ? one.value("template", Json()) : one;
    if (named && source.is_string()) return source;
  }
  return "";
}

}  // namespace

StatusOr<Codec> Codec::Create(const Companions& files, const nlohmann::json& config) {
  HS_ASSIGN_OR_RETURN(Json settings, ReadTokenizerSettings(files));
  // `AutoTokenizer` gives this family its own class, whichever the folder names.
  if (config.value("model_type", Json()) == "qwen2") settings["tokenizer_class"] = "Qwen2Tokenizer";
  // `AutoTokenizer` takes Mistral's tokenizer.json as it is, though the folders name Llama's class.
  if (config.value("model_type", Json()) == "mistral")
    settings["tokenizer_class"] = "PreTrainedTokenizerFast";
  NameDefaultTokens(settings);
  HS_ASSIGN_OR_RETURN(const Json generation, ReadCompanion(files, "generation_config.json"));
  const nlohmann::ordered_json names = NamedTokens(settings);
  Codec codec{.tokenizer = Tokenizer::Bytes()};
  HS_RETURN_IF_ERROR(ReadTokenizer(files, settings, codec));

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

  const std::string source = TemplateSource(files, settings, "default");
  if (!source.empty()) codec.chat = ChatFormat::Create(source, codec.tokenizer, names);
  if (const std::string tools = TemplateSource(files, settings, "tool_use"); !tools.empty())
    codec.tool_chat = ChatFormat::Create(tools, codec.tokenizer, names);
  codec.fingerprint = ChecksumOf(fmt::format(
      "{} {} {} {}", codec.tokenizer.is_bytes() ? "" : ChecksumOf(files.at("tokenizer.json")),
      codec.end.value_or(-1), settings.dump(), source));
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

void Codec::StripFrame(std::span<const int32_t> prefix, std::span<const int32_t> suffix,
                       std::vector<int32_t>& ids) const {
  if (tokenizer.is_bytes()) return;  // Its frame is ordinary text.
  if (ids.size() >= prefix.size() && std::equal(prefix.begin(), prefix.end(), ids.begin()))
    ids.erase(ids.begin(), ids.begin() + std::ssize(prefix));
  // A template often leaves a newline after its end token.
  const auto last =
      std::find_if_not(ids.rbegin(), ids.rend(), [&](int32_t id) { return tokenizer.IsBlank(id); });
  if (!suffix.empty() && ids.rend() - last >= std::ssize(suffix) &&
      std::equal(suffix.rbegin(), suffix.rend(), last))
    ids.erase(last.base() - std::ssize(suffix), ids.end());
}

std::vector<int32_t> Codec::SentenceSuffix() const {
  std::vector<int32_t> ids = Suffix();
  if (ids.empty() && end) ids.push_back(*end);
  return ids;
}

}  // namespace halfstep::text
