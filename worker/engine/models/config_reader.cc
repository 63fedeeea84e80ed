#include "worker/engine/models/config_reader.h"

#include <algorithm>
#include <map>

#include "common/text.h"

namespace halfstep {

using Json = nlohmann::json;

ConfigReader::ConfigReader(Json config) : config_(std::move(config)) {
  // What any config.json may hold: bookkeeping, and settings for inference.
  PassThrough({"architectures",
               "auto_map",
               "chunk_size_feed_forward",
               "classifier_dropout",
               "dtype",
               "finetuning_task",
               "gradient_checkpointing",
               "id2label",
               "label2id",
               "num_labels",
               "output_attentions",
               "output_hidden_states",
               "output_past",
               "pad_token_id",
               "prefix",
               "problem_type",
               "return_dict",
               "sep_token_id",
               "task_specific_params",
               "tf_legacy_loss",
               "tokenizer_class",
               "torch_dtype",
               "torchscript",
               "transformers.js_config",
               "transformers_version",
               "unsloth_fixed",
               "unsloth_version",
               "use_bfloat16",
               "use_cache"});
  PassThrough({"bad_words_ids",
               "begin_suppress_tokens",
               "diversity_penalty",
               "do_sample",
               "early_stopping",
               "encoder_no_repeat_ngram_size",
               "exponential_decay_length_penalty",
               "forced_bos_token_id",
               "forced_eos_token_id",
               "length_penalty",
               "max_length",
               "min_length",
               "no_repeat_ngram_size",
               "num_beam_groups",
               "num_beams",
               "num_return_sequences",
               "output_scores",
               "remove_invalid_values",
               "repetition_penalty",
               "return_dict_in_generate",
               "suppress_tokens",
               "temperature",
               "top_k",
               "top_p",
               "typical_p"});
  Require("add_cross_attention", false);
  Require("cross_attention_hidden_size", nullptr);
  Require("pruned_heads", Json::object());
  Require("quantization_config", nullptr);
  Require("tie_encoder_decoder", false);
}

void ConfigReader::Alias(const std::string& alias, const std::string& key) {
  known_.push_back(alias);
  if (!Has(alias)) {
    config_.erase(alias);
    return;
  }
  if (Has(key) && config_[key] != config_[alias]) {
    Refuse(
        alias,
        fmt::format("is another name for {}, which has a different value; keep one of them", key));
  }
  config_[key] = Json(config_[alias]);
  config_.erase(alias);
}

void ConfigReader::Flatten(const std::string& key) {
  if (Has(key) && !config_[key].is_object()) RefuseValue(key, "a mapping");
  const Json entries = Remove(key);
  if (!entries.is_object()) return;
  for (const auto& [name, value] : entries.items())
    config_[fmt::format("{}.{}", key, name)] = value;
}

Json ConfigReader::Peek(const std::string& key, const Json& fallback) {
  known_.push_back(key);
  return config_.contains(key) ? config_[key] : fallback;
}

Json ConfigReader::Remove(const std::string& key) {
  known_.push_back(key);
  Json value = config_.value(key, Json());
  config_.erase(key);
  return value;
}

void ConfigReader::Set(const std::string& key, Json value) {
  known_.push_back(key);
  config_[key] = std::move(value);
}

void ConfigReader::Require(const std::string& key, const Json& value) {
  known_.push_back(key);
  if (Has(key) && config_[key] != value)
    RefuseAsUnsupported(key, value.is_null()
                                 ? "is not supported"
                                 : fmt::format("is not supported, other than as {}", value.dump()));
}

int64_t ConfigReader::DivideAmong(const std::string& heads_key, const std::string& total_key) {
  if (!status_.ok()) return 1;
  const int64_t heads = config_[heads_key];
  const int64_t total = config_[total_key];
  if (total % heads == 0) return total / heads;
  Refuse(heads_key, fmt::format("is {}, which does not divide {}, {}; change one of them", heads,
                                total_key, total));
  return 1;
}

const Json& ConfigReader::Take(const std::string& key, Json fallback) {
  known_.push_back(key);
  Json& value = config_[key];
  if (!value.is_null() && value != fallback)
    chosen_[key] = value.is_number() ? Json(value.get<double>()) : value;
  if (value.is_null()) value = std::move(fallback);
  return value;
}

int64_t ConfigReader::Size(const std::string& key, int64_t fallback, int64_t max) {
  const Json& value = Take(key, fallback);
  if (value.is_number_integer() && value >= 1 && value <= max) return value.get<int64_t>();
  RefuseValue(key, fmt::format("a whole number from 1 to {}", max));
  return fallback;
}

double ConfigReader::Number(const std::string& key, double fallback, double min, double max) {
  const Json& value = Take(key, fallback);
  if (!value.is_number() || value < min || value > max) {
    RefuseValue(key, fmt::format("a number from {} to {}", min, max));
    return fallback;
  }
  // `transformers` checks that a float's key does not hold an integer.
  return (config_[key] = value.get<double>()).get<double>();
}

double ConfigReader::Probability(const std::string& key, double fallback) {
  return Number(key, fallback, 0, 0.999);
}

bool ConfigReader::Flag(const std::string& key, bool fallback) {
  const Json& value = Take(key, fallback);
  if (value.is_boolean()) return value.get<bool>();
  RefuseValue(key, "true or false");
  return fallback;
}

std::string ConfigReader::Choice(const std::string& key, const std::string& fallback,
                                 const std::vector<std::string>& choices) {
  const Json& value = Take(key, fallback);
  std::string choice = value.is_string() ? Lowercase(value.get<std::string>()) : value.dump();
  if (std::ranges::find(choices, choice) == choices.end()) {
    RefuseAsUnsupported(key, fmt::format("is {}, which is not supported; {}", value.dump(),
                                         Suggest(choice, choices)));
    return fallback;
  }
  config_[key] = choice;
  return choice;
}

kernels::Nonlinearity ConfigReader::Activation(const std::string& key,
                                               const std::string& fallback) {
  using enum kernels::Nonlinearity;
  const std::map<std::string, kernels::Nonlinearity> functions = {
      {"gelu", kGeluErf},      {"gelu_fast", kGeluTanh},
      {"gelu_new", kGeluTanh}, {"gelu_pytorch_tanh", kGeluTanh},
      {"relu", kRelu},         {"silu", kSilu},
      {"swish", kSilu}};
  std::vector<std::string> names;
  names.reserve(functions.size());
  for (const auto& [name, function] : functions) names.push_back(name);
  return functions.at(Choice(key, fallback, names));
}

void ConfigReader::TokenId(const std::string& key, int64_t fallback, int64_t vocab_size) {
  known_.push_back(key);
  if (!config_.contains(key)) config_[key] = fallback < vocab_size ? Json(fallback) : Json();
}

void ConfigReader::PassThrough(std::initializer_list<const char*> keys) {
  known_.insert(known_.end(), keys.begin(), keys.end());
}

void ConfigReader::Refuse(const std::string& key, const std::string& why) {
  status_.Update(Invalid("model.config.{} {}", key, why));
}

void ConfigReader::RefuseAsUnsupported(const std::string& key, const std::string& why) {
  status_.Update(AsUnsupported(Invalid("model.config.{} {}", key, why)));
}

void ConfigReader::RefuseValue(const std::string& key, const std::string& wanted) {
  Refuse(key, fmt::format("is {}, but must be {}{}", config_[key].dump(), wanted,
                          config_[key].is_string() ? ", without quotes" : ""));
}

Status ConfigReader::Finish() const {
  // A misspelt key first: other faults may only follow from the default that took its place.
  for (const auto& [key, value] : config_.items()) {
    if (std::ranges::find(known_, key) != known_.end() || key.starts_with('_')) continue;
    // Its keys may be those of the value that is unsupported.
    return InvalidFor(status_, "model.config.{} is not a key of this model; {}", key,
                      Suggest(key, known_));
  }
  return status_;
}

std::string ConfigReader::Export(const std::string& architecture) const {
  Json config = config_;
  config["architectures"] = {architecture};
  config.erase("auto_map");  // It names code that is not exported.
  return config.dump();
}

}  // namespace halfstep
