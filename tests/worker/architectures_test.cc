// Each architecture against `transformers`.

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
            "use_sliding_window is not supported"},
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

}  // namespace
}  // namespace halfstep::testing
