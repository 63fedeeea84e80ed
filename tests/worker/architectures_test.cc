// Each architecture against `transformers`.

#include "common/checksum.h"
#include "tests/worker/model_fixture.h"

namespace halfstep::testing {
namespace {

class Architecture : public ::testing::TestWithParam<std::string> {
 protected:
  const ModelFixture fixture_{GetParam()};
};

TEST_P(Architecture, LogitsLossAndGradientsMatchUnderEveryRecipe) {
  for (const Recipe& recipe : kRecipes) {
    SCOPED_TRACE(recipe.name);
    const double tolerance = recipe.activations == DType::kF32   ? 2e-5
                             : recipe.activations == DType::kF16 ? 2e-2
                                                                 : 1.5e-1;
    Rank rank(fixture_.Spec(WithRecipe(std::string(recipe.name))));
    EXPECT_LT(RelativeError(fixture_.Logits(rank), fixture_.Expected("logits")), tolerance);
    fixture_.ExpectLossAndGradients(rank, tolerance);
  }
}

TEST_P(Architecture, FreezingLeavesTheOtherGradientsAsTheyWere) {
  const std::vector<std::string> names = [&] {
    const Rank whole(fixture_.Spec(""));
    std::vector<std::string> trained;
    for (const NamedTensor& master : whole.store->Masters()) trained.push_back(master.name);
    return trained;
  }();
  for (size_t first = 0; first < names.size(); ++first) {
    // Each on its own, and with some of those that the backward pass comes to first.
    v1::JobSpec spec = fixture_.Spec(WithRecipe("fp32"));
    spec.mutable_model()->add_trainable(names[first]);
    for (size_t other = 0; first % 2 == 1 && other < first; other += 5)
      spec.mutable_model()->add_trainable(names[other]);
    Rank rank(spec);
    fixture_.ExpectLossAndGradients(rank, 2e-5);
  }
}

TEST_P(Architecture, RecomputationGivesTheSameBits) {
  for (const char* changes : {"", "model {lora {rank: 2}}", "model {trainable: '*.1.*'}"}) {
    if (GetParam() == "albert" && std::string(changes).find(".1.") != std::string::npos) continue;
    v1::JobSpec spec = fixture_.Spec(changes);
    const char* dropout = GetParam() == "bart"    ? "dropout"
                          : fixture_.Has("types") ? "hidden_dropout_prob"
                                                  : "attention_dropout";
    (*spec.mutable_model()->mutable_config()->mutable_fields())[dropout].set_number_value(0.2);
    const auto train = [&](bool recomputes) {
      Rank rank(spec);
      worker::v1::TrainTask task = Attempt("fp16", 4, 3);
      task.set_recompute(recomputes);
      task.set_wants_segments(true);
      std::string reports;
      for (int step = 1; step <= 2; ++step) {
        worker::v1::Trained trained = fixture_.Train(rank, task);
        reports += fmt::format("{} ", trained.timings().operations());
        trained.clear_timings();
        reports += trained.DebugString();
        rank.trainer.Apply(Step(step, 0.01));
      }
      return std::pair(Must(rank.store->Digest()), reports);
    };
    EXPECT_EQ(train(true), train(false)) << changes;
  }
}

TEST_P(Architecture, GeneratesTheSameTokens) {
  if (!fixture_.Has("generated")) GTEST_SKIP() << "a masked language model does not generate";
  Rank rank(fixture_.Spec(WithRecipe("fp32")));
  fixture_.ExpectGenerated(rank);
}

INSTANTIATE_TEST_SUITE_P(All, Architecture, ::testing::ValuesIn(kFixtureModels),
                         [](const auto& entry) { return entry.param; });

TEST(Configs, AKeyThatChangesTheMathsIsRefusedByName) {
  for (const auto& [config, fault] : std::vector<std::pair<std::string, std::string>>{
           {R"({"model_type": "llama", "rope_scaling": {"type": "yarn"}})",
            R"(rope_scaling.rope_type is "yarn", which is not supported)"},
           {R"({"model_type": "llama", "rope_scaling": {"rope_type": "linear", "mscale": 2}})",
            "rope_scaling.mscale is not a key"},
           {R"({"model_type": "llama", "partial_rotary_factor": 0.5})",
            "partial_rotary_factor is not supported"},
           {R"({"model_type": "llama", "num_key_value_heads": 5})",
            "num_key_value_heads is 5, which does not divide"},
           {R"({"model_type": "llama", "sliding_window": 8})", "sliding_window is not a key"},
           {R"({"model_type": "llama", "quantization_config": {"bits": 4}})",
            "quantization_config is not supported"},
           {R"({"model_type": "qwen2", "use_sliding_window": true})",
            "sliding_window is 4096, but the model has 32768 positions"},
           {R"({"model_type": "qwen3", "use_sliding_window": true, "num_hidden_layers": 29})",
            "sliding_window is 4096, but the model has 32768 positions"},
           {R"({"model_type": "qwen3", "use_sliding_window": true, "num_hidden_layers": 2,
                "layer_types": ["full_attention", "sliding_attention"]})",
            "sliding_window is 4096"},
           {R"({"model_type": "qwen3", "use_sliding_window": "true"})", "must be true or false"},
           {R"({"model_type": "qwen3", "use_sliding_window": true, "max_window_layers": "2"})",
            "max_window_layers is \"2\", but must be a whole number"},
           {R"({"model_type": "qwen3", "layer_types": ["linear_attention"]})",
            "layer_types is not supported"},
           {R"({"model_type": "qwen3", "head_dim": 7})", "head_dim leaves 7 elements"},
           {R"({"model_type": "mistral"})", "set model.config.max_position_embeddings to 4096"},
           {R"({"model_type": "mistral", "sliding_window": 19, "max_position_embeddings": 20})",
            "or model.config.sliding_window to 20"},
           {R"({"model_type": "mistral", "sliding_window": 0})", "sliding_window is 0, but must"},
           {R"({"model_type": "mistral", "layer_types": ["full_attention"]})",
            "layer_types makes this a Ministral model"},
           {R"({"model_type": "qwen2", "layer_types": ["sliding_attention"]})",
            "layer_types is not supported"},
           {R"({"model_type": "gpt_neox", "rotary_pct": 0.1})", "they turn in pairs"},
           {R"({"model_type": "bart", "encoder_layerdrop": 0.1})",
            "encoder_layerdrop is not supported"},
           {R"({"model_type": "bert", "position_embedding_type": "relative_key"})",
            "position_embedding_type is not supported"},
           {R"({"model_type": "albert", "num_hidden_groups": 2})",
            "num_hidden_groups is not supported"}}) {
    EXPECT_THAT(BuildModel(nlohmann::json::parse(config)), IsRefusedWith(fault));
  }
}

std::unique_ptr<Model> Build(const std::string& config, const ModelOptions& options = {}) {
  return Must(BuildModel(nlohmann::json::parse(config), options));
}

TEST(Configs, AWindowThatHidesNoTokenIsAccepted) {
  for (const char* config :
       {R"({"model_type": "mistral", "sliding_window": null})",
        R"({"model_type": "mistral", "max_position_embeddings": 4096})",
        R"({"model_type": "mistral", "sliding_window": 131072})",
        R"({"model_type": "qwen3", "sliding_window": 8, "max_window_layers": 0})",
        R"({"model_type": "qwen3", "use_sliding_window": true, "sliding_window": null})",
        R"({"model_type": "qwen3", "use_sliding_window": true, "num_hidden_layers": 28})"}) {
    const StatusOr<std::unique_ptr<Model>> model = BuildModel(nlohmann::json::parse(config));
    ASSERT_TRUE(model.ok()) << config << model.status();
    const StatusOr<std::unique_ptr<Model>> exported =
        BuildModel(nlohmann::json::parse((*model)->config_json));
    EXPECT_TRUE(exported.ok()) << config << exported.status();
  }
}

TEST(Configs, LayerTypesThatOverruleMaxWindowLayersAreExportedForTheLayersThatAreKept) {
  const std::unique_ptr<Model> model = Build(
      R"({"model_type": "qwen3", "use_sliding_window": true, "max_window_layers": 0,
          "num_hidden_layers": 2, "layer_types": ["full_attention", "full_attention"]})",
      {.layers = {1}});
  EXPECT_EQ(nlohmann::json::parse(model->config_json)["layer_types"].dump(),
            R"(["full_attention"])");
}

// The counts are those of `transformers`, for the same keys.
TEST(Configs, MissingAndNullKeysGiveTheSizesThatTransformersDoes) {
  for (const auto& [config, parameters] : std::vector<std::pair<std::string, int64_t>>{
           {R"({"model_type": "mistral", "sliding_window": null})", 7'241'732'096},
           {R"({"model_type": "qwen3"})", 12'049'461'248},
           {R"({"model_type": "qwen3", "num_attention_heads": 64})", 13'123'203'072},
           {R"({"model_type": "qwen3", "num_attention_heads": 64, "num_key_value_heads": null})",
            14'196'944'896}}) {
    EXPECT_EQ(Build(config)->CountParameters(), parameters) << config;
  }
}

// A checkpoint stores the fingerprint, and a job resumes only under the same one.
TEST(Configs, AFingerprintHoldsOnlyTheValuesThatDifferFromTheDefaults) {
  for (const auto& [config, chosen] : std::vector<std::pair<std::string, std::string>>{
           {R"({"model_type": "llama", "head_dim": 128, "mlp_bias": true, "hidden_size": 4096})",
            R"({"head_dim":128.0,"mlp_bias":true,"model_type":"llama"})"},
           {R"({"model_type": "qwen2", "num_attention_heads": 8, "num_key_value_heads": null,
                "use_sliding_window": false, "sliding_window": 9, "max_window_layers": 1})",
            R"({"model_type":"qwen2","num_attention_heads":8.0})"},
           {R"({"model_type": "qwen3", "num_attention_heads": 8, "num_key_value_heads": null})",
            R"({"model_type":"qwen3","num_attention_heads":8.0,"num_key_value_heads":8.0})"}}) {
    EXPECT_EQ(Build(config)->config_fingerprint, ChecksumOf(chosen)) << config;
  }
}

}  // namespace
}  // namespace halfstep::testing
