#include "worker/engine/special_tokens.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <vector>

#include "common/text.h"
#include "worker/engine/pretrained_config.h"

namespace halfstep {
namespace {

constexpr size_t kMaxRowsCompared = 512;
constexpr size_t kMaxTokensNamed = 6;

double SquaredDistance(const std::vector<float>& a, const std::vector<float>& b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0, std::plus(),
                               [](double x, double y) { return (x - y) * (x - y); });
}

// A token that pretraining never saw keeps a row that is nearly zero, or that has drifted to where
// the other unseen tokens' rows have.
StatusOr<std::set<int32_t>> UntrainedRows(const Parameter& table, const WeightSource& weights,
                                          const text::Tokenizer& tokenizer,
                                          const std::set<int32_t>& tokens) {
  std::map<int32_t, std::vector<float>> rows;
  for (const std::set<int32_t>* ids : {&tokens, &tokenizer.added_ids()}) {
    for (const int32_t id : *ids) {
      if (id >= table.rows() || rows.size() == kMaxRowsCompared || rows.contains(id)) continue;
      HS_RETURN_IF_ERROR(weights.Read(table, id * table.columns(),
                                      rows[id] = std::vector<float>(table.columns())));
    }
  }
  const std::vector<float> zeros(table.columns());
  std::set<int32_t> untrained;
  for (const auto& entry : rows) {
    const auto& [id, row] = entry;
    if (!tokens.contains(id) || tokenizer.IsBlank(id)) continue;
    const double size = SquaredDistance(row, zeros);
    const auto is_twin = [&](const auto& other) {
      return other.first != entry.first &&
             SquaredDistance(entry.second, other.second) < 0.01 * size;
    };
    if (size < 1e-8 || id >= weights.first_new_token().value_or(INT64_MAX) ||
        std::ranges::any_of(rows, is_twin))
      untrained.insert(id);
  }
  return untrained;
}

}  // namespace

Status DescribeStops(const Model& model, const text::Codec& codec, bool chats, SmallFiles& files) {
  std::vector<int32_t> stops;
  const auto add = [&](std::span<const int32_t> ids) {
    for (const int32_t id : ids) {
      if (id < model.vocabulary && std::ranges::count(stops, id) == 0) stops.push_back(id);
    }
  };
  add(codec.stops);
  if (chats && codec.chat.ok()) add(codec.chat->turn_ends());
  if (chats && codec.tool_chat && codec.tool_chat->ok()) add((*codec.tool_chat)->turn_ends());

  // Without that file, `transformers` goes by config.json.
  HS_ASSIGN_OR_RETURN(ConfigJson generation, text::ReadCompanion(files, kGenerationConfigFile));
  if (!files.contains(kGenerationConfigFile)) {
    const ConfigJson config = ConfigJson::parse(model.config_json);
    for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
      if (!config.value(key, ConfigJson()).is_null()) generation[key] = config[key];
    }
  }
  const ConfigJson given = generation.value("eos_token_id", ConfigJson());
  if (std::set<ConfigJson>(given.begin(), given.end()) ==
      std::set<ConfigJson>(stops.begin(), stops.end()))
    return OkStatus();
  generation["eos_token_id"] = stops.empty() ? ConfigJson() : ConfigJson(stops);
  generation.erase("_from_model_config");  // It would let config.json override this file.
  files[kGenerationConfigFile] = generation.dump(2) + "\n";
  return OkStatus();
}

StatusOr<std::optional<std::string>> FindUntrainedTokens(const Model& model,
                                                         const WeightSource& weights,
                                                         const text::Tokenizer& tokenizer,
                                                         const std::set<int32_t>& tokens) {
  std::set<int32_t> untrained;
  std::vector<std::string> tables;
  for (const Parameter* table : model.by_token) {
    if (!table->frozen || !table->is_matrix() || tokens.empty()) continue;
    HS_ASSIGN_OR_RETURN(const std::set<int32_t> ids,
                        UntrainedRows(*table, weights, tokenizer, tokens));
    untrained.insert(ids.begin(), ids.end());
    tables.push_back(table->name);
  }
  if (untrained.empty()) return std::nullopt;
  std::vector<std::string> names;
  for (const int32_t id : untrained) {
    if (names.size() < kMaxTokensNamed) names.push_back(Abridge(tokenizer.PieceOf(id), 30));
  }
  return fmt::format(
      "the data has {}{}, which the pretrained model never learnt and whose rows are frozen, so "
      "the model cannot learn to write them; set model.trainable to [{}]",
      fmt::join(names, ", "), untrained.size() > names.size() ? " and others" : "",
      fmt::join(tables, ", "));
}

}  // namespace halfstep
