#include "worker/tokenizer/tokenizer_settings.h"

#include <absl/strings/numbers.h>

#include <algorithm>
#include <vector>

#include "common/json_text.h"

namespace halfstep::text {
namespace {

using Json = nlohmann::json;

constexpr const char* kDecoderKey = "added_tokens_decoder";
constexpr const char* kQwen2Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|)"
    R"(\s*[\r\n]+|\s+(?!\S)|\s+)";

// A token is its text, or else an object with a `content`. Null if it is neither.
Json ContentOf(const Json& token) {
  const Json content = token.is_object() ? token.value("content", Json()) : token;
  return content.is_string() ? content : Json();
}

// Those that the settings name, and then those that they only list.
std::vector<Json> SpecialTokens(const Json& settings) {
  std::vector<Json> tokens;
  for (const char* key :
       {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"})
    tokens.push_back(settings.value(key, Json()));
  for (const char* key : {"extra_special_tokens", "additional_special_tokens"}) {
    for (const Json& token : settings.value(key, Json())) tokens.push_back(token);
  }
  std::erase_if(tokens, [](const Json& token) { return ContentOf(token).is_null(); });
  return tokens;
}

// A tokenizer.json's `added_tokens`, which grow as `tokenizers` adds to them.
class AddedTokenList {
 public:
  explicit AddedTokenList(Json& tokenizer)
      : list_(tokenizer["added_tokens"]),
        vocabulary_(tokenizer.at("model").at("vocab")),
        next_id_(std::ssize(vocabulary_)) {
    for (size_t place = 0; place < list_.size(); ++place) {
      places_[list_[place].at("content")] = place;
      next_id_ = std::max(next_id_, list_[place].at("id").get<int64_t>() + 1);
    }
  }

  bool Has(const std::string& content) const { return places_.contains(content); }
  bool changed() const { return changed_; }

  // A new token gets the next free id, whatever id the settings give it.
  void Put(const Json& token, bool special) {
    const std::string content = ContentOf(token);
    if (content.empty()) return;
    if (!Has(content)) {
      places_[content] = list_.size();
      const int64_t id =
          vocabulary_.contains(content) ? vocabulary_[content].get<int64_t>() : next_id_++;
      list_.push_back({{"id", static_cast<uint64_t>(id)}, {"content", content}});
    }
    Json& entry = list_[places_[content]];
    for (const auto& [key, fallback] : {std::pair("single_word", false),
                                        {"lstrip", false},
                                        {"rstrip", false},
                                        {"normalized", !special}}) {
      const bool value = token.is_object() ? token.value(key, fallback) : fallback;
      changed_ |= entry[key] != value;
      entry[key] = value;
    }
    entry["special"] = special || entry.value("special", false);
  }

 private:
  Json& list_;
  const Json& vocabulary_;
  int64_t next_id_;
  std::map<std::string, size_t> places_;
  bool changed_ = false;
};

bool AddTokens(const Json& settings, Json& tokenizer) {
  AddedTokenList added(tokenizer);
  std::map<int64_t, Json> by_id;
  const Json decoder = settings.value(kDecoderKey, Json::object());
  for (const auto& [key, token] : decoder.items()) {
    if (int64_t id = 0; absl::SimpleAtoi(key, &id)) by_id[id] = token;
  }
  const std::vector<Json> specials = SpecialTokens(settings);
  for (const auto& [id, token] : by_id) {
    const bool is_named = std::ranges::count(specials, ContentOf(token), &ContentOf) > 0;
    if (token.is_object()) {
      added.Put(token, token.value("special", false) || is_named);
    } else if (!added.Has(token)) {
      added.Put(token, is_named);
    }
  }
  for (const Json& token : specials) {
    if (!added.Has(ContentOf(token))) added.Put(token, /*special=*/true);
  }
  return added.changed();
}

// Whether the settings name the tokenizer class of one of `families`.
bool HasClass(const Json& settings, std::initializer_list<std::string> families) {
  const Json name = settings.value("tokenizer_class", Json());
  return std::ranges::any_of(families, [&](const std::string& family) {
    return name == family + "Tokenizer" || name == family + "TokenizerFast";
  });
}

// A class other than the generic one builds some stages from its settings, whatever the file has.
void SetStages(const Json& settings, Json& tokenizer) {
  const auto is = [&](std::initializer_list<std::string> families) {
    return HasClass(settings, families);
  };
  const auto flag = [&](const char* key, bool fallback) {
    const Json value = settings.value(key, Json());
    return value.is_boolean() ? value.get<bool>() : fallback;
  };
  Json& normalizer = tokenizer["normalizer"];
  Json& splitter = tokenizer["pre_tokenizer"];
  if (is({"Bert", "DistilBert", "Electra"}) && normalizer.is_object() &&
      normalizer["type"] == "BertNormalizer") {
    normalizer["lowercase"] = flag("do_lower_case", true);
    normalizer["handle_chinese_chars"] = flag("tokenize_chinese_chars", true);
    normalizer["strip_accents"] = settings.value("strip_accents", Json());
  } else if (is({"GPT2", "GPTNeoX", "Roberta", "Bart", "Qwen2"}) &&
             splitter.dump().find(R"("type":"ByteLevel")") != std::string::npos) {
    if (tokenizer["model"].contains("ignore_merges")) tokenizer["model"]["ignore_merges"] = false;
    normalizer = is({"GPTNeoX", "Qwen2"}) ? Json{{"type", "NFC"}} : Json();
    splitter = {{"type", "ByteLevel"},
                {"add_prefix_space", flag("add_prefix_space", false)},
                {"trim_offsets", true},
                {"use_regex", !is({"Qwen2"})}};
    const Json words = {{"type", "Split"},
                        {"pattern", {{"Regex", kQwen2Words}}},
                        {"behavior", "Isolated"},
                        {"invert", false}};
    if (is({"Qwen2"}))
      splitter = {{"type", "Sequence"}, {"pretokenizers", Json::array({words, splitter})}};
  } else if (is({"Llama"}) && tokenizer.at("model").value("byte_fallback", false)) {
    normalizer = nullptr;
    splitter = {{"type", "Metaspace"},
                {"replacement", "\u2581"},
                {"prepend_scheme", !flag("add_prefix_space", true) ? "never"
                                   : flag("legacy", false)         ? "always"
                                                                   : "first"},
                {"split", false}};
  }
}

}  // namespace

StatusOr<Json> ReadCompanion(const Companions& files, const std::string& name) {
  if (!files.contains(name)) return StatusOr<Json>(absl::in_place, Json::object());
  StatusOr<Json> json = ParseJsonObject(files.at(name));
  if (!json.ok()) return Invalid("{} {}", name, Message(json.status()));
  return json;
}

StatusOr<Json> ReadTokenizerSettings(const Companions& files) {
  HS_ASSIGN_OR_RETURN(Json settings, ReadCompanion(files, "tokenizer_config.json"));
  HS_ASSIGN_OR_RETURN(const Json named, ReadCompanion(files, "special_tokens_map.json"));
  HS_ASSIGN_OR_RETURN(const Json added, ReadCompanion(files, "added_tokens.json"));
  // The two older files count for little once the settings list the added tokens themselves.
  const bool lists_tokens = settings.contains(kDecoderKey);
  for (const auto& [key, token] : named.items()) {
    if (!lists_tokens || (key.ends_with("_token") && !settings.contains(key)))
      settings[key] = token;
  }
  for (const auto& [content, id] : added.items()) {
    if (!lists_tokens) settings[kDecoderKey][id.dump()] = content;
  }
  return StatusOr<Json>(absl::in_place, std::move(settings));
}

void NameDefaultTokens(Json& settings) {
  const auto name = [&](std::initializer_list<std::string> families,
                        const std::map<std::string, std::string>& tokens) {
    if (!HasClass(settings, families)) return;
    for (const auto& [role, token] : tokens) settings.emplace(role + "_token", token);
  };
  const std::string end = "<|endoftext|>";
  name({"GPT2", "GPTNeoX"}, {{"bos", end}, {"eos", end}, {"unk", end}});
  name({"GPTNeoX"}, {{"pad", "<|padding|>"}});
  name({"Qwen2"}, {{"eos", end}, {"unk", end}, {"pad", end}});
  name({"Llama", "Roberta", "Bart"}, {{"bos", "<s>"}, {"eos", "</s>"}, {"unk", "<unk>"}});
  name({"Roberta", "Bart"},
       {{"sep", "</s>"}, {"pad", "<pad>"}, {"cls", "<s>"}, {"mask", "<mask>"}});
  name(
      {"Bert", "DistilBert", "Electra"},
      {{"unk", "[UNK]"}, {"sep", "[SEP]"}, {"pad", "[PAD]"}, {"cls", "[CLS]"}, {"mask", "[MASK]"}});
}

nlohmann::ordered_json NamedTokens(const Json& settings) {
  nlohmann::ordered_json names = nlohmann::ordered_json::object();
  for (const auto& [key, token] : settings.items()) {
    if (const Json content = ContentOf(token); key.ends_with("_token") && content.is_string())
      names[key] = content.get<std::string>();
  }
  return names;
}

StatusOr<bool> ApplyTokenizerSettings(const Json& settings, Json& tokenizer) {
  if (settings.value("split_special_tokens", Json()) == true)
    return Invalid("tokenizer_config.json has split_special_tokens, which is not supported");
  try {
    const auto stages = [&] {
      return Json::array({tokenizer["normalizer"], tokenizer["pre_tokenizer"],
                          tokenizer["model"].value("ignore_merges", false)});
    };
    const Json before = stages();
    SetStages(settings, tokenizer);
    return AddTokens(settings, tokenizer) || stages() != before;
  } catch (const Json::exception& error) {
    const std::string_view why = error.what();
    return Invalid("tokenizer.json and tokenizer_config.json do not make a tokenizer: {}",
                   why.substr(why.find("] ") + 2));
  }
}

}  // namespace halfstep::text
