// GPT-2 against `transformers`. tests/fixtures/make_gpt2.py made the fixtures.

#include <cmath>

#include "common/safetensors.h"
#include "tests/support/files.h"
#include "tests/worker/rank.h"

namespace halfstep::testing {
namespace {

using Json = nlohmann::json;

class Fixture {
 public:
  explicit Fixture(const std::string& name, const std::string& optimizer = "")
      : rank(Json::parse(Must(ReadFile(Fixtures() / name / "config.json", 1 << 20))), optimizer),
        expected_(Must(SafetensorsReader::Open(Fixtures() / name / "expected.safetensors"))) {
    const Path weights = Fixtures() / name / "model.safetensors";
    const std::vector<NamedTensor> masters = rank.store->Masters();
    Must(LoadTensors(rank.device, masters, Must(StoredTensors::Open(std::array{weights}))));
    EXPECT_EQ(Must(SafetensorsReader::Open(weights)).entries().size(), masters.size());
  }

  std::vector<double> Expected(const std::string& name) const {
    std::vector<double> values;
    Must(expected_.Read(expected_.entries().at(name),
                        [&](int64_t, std::span<const std::byte> bytes) {
                          for (size_t i = 0; i < bytes.size(); i += 4)
                            values.push_back(Decode(DType::kF32, &bytes[i]));
                          return OkStatus();
                        }));
    return values;
  }

  ListedSequences BatchOf(int64_t step) const {
    const std::vector<double> tokens = Expected("tokens");
    std::vector<std::vector<int32_t>> sequences(4);
    for (int64_t i = 0; i < int64_t{4} * 17; ++i) {
      if (const double token = tokens[(step - 1) * 4 * 17 + i]; token >= 0)
        sequences[i / 17].push_back(static_cast<int32_t>(token));
    }
    return ListedSequences(sequences);
  }

  worker::v1::Trained Train(const worker::v1::TrainTask& task, int64_t step) {
    SoloCommunicator alone;
    worker::v1::Trained trained;
    Must(rank.trainer.Train(task, BatchOf(step), alone, trained));
    return trained;
  }

  Rank rank;

 private:
  SafetensorsReader expected_;
};

class Gpt2 : public ::testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  static std::string name() { return std::get<0>(GetParam()); }
  static std::string recipe() { return std::get<1>(GetParam()); }
  static double tolerance() { return recipe() == "fp32" ? 1e-5 : recipe() == "bf16" ? 8e-2 : 1e-2; }
};

TEST_P(Gpt2, LogitsMatch) {
  Fixture fixture(name(), WithRecipe(recipe()));
  Rank& rank = fixture.rank;
  StageRunner runner(rank.device, *rank.model);
  for (int sample = 0; sample < 4; ++sample)
    Must(fixture.BatchOf(1).Append(sample, 0, runner.batch()));
  runner.batch().targets.clear();
  const Matrix logits = Download(rank.device, runner.Forward({.recipe = rank.UseRecipe(recipe())}));
  EXPECT_LT(RelativeError(logits.values, fixture.Expected("logits")), tolerance());
}

TEST_P(Gpt2, LossAndEveryGradientMatch) {
  Fixture fixture(name(), WithRecipe(recipe()));
  const worker::v1::TrainTask task = Attempt(recipe(), 4, 3);
  const worker::v1::Scores scores = fixture.Train(task, 1).scores();
  EXPECT_NEAR(scores.loss_sum() / scores.weight(), fixture.Expected("adamw/losses")[0],
              tolerance());
  for (const auto& [parameter_name, parameter] : fixture.rank.Parameters()) {
    Matrix gradient = Download(fixture.rank.device, parameter->gradient);
    for (double& value : gradient.values) value /= task.loss_scale();
    EXPECT_LT(RelativeError(gradient.values, fixture.Expected("gradient/" + parameter_name)),
              tolerance())
        << parameter_name;
  }
}

void ExpectTenStepsToMatch(const std::string& name, const std::string& recipe,
                           const std::string& rule, double tolerance) {
  Fixture fixture(
      name, WithRecipe(recipe) + fmt::format("optimizer {{kind: '{}' weight_decay: 0.1 {}}}", rule,
                                             rule == "sgd" ? "" : "beta2: 0.99 eps: 1e-4"));
  for (int64_t step = 1; step <= 10; ++step) {
    const worker::v1::Trained trained = fixture.Train(Attempt(recipe, 4, 2), step);
    EXPECT_NEAR(trained.scores().loss_sum() / trained.scores().weight(),
                fixture.Expected(rule + "/losses")[step - 1], tolerance);
    worker::v1::Decision decision;
    decision.set_step(step);
    decision.set_lr(0.01);
    decision.set_clip_factor(std::min(1.0, 1 / (trained.grad_norm() + 1e-6)));
    fixture.rank.trainer.Apply(decision);
  }
  for (const NamedTensor& master : fixture.rank.store->Masters()) {
    EXPECT_LT(RelativeError(Download(fixture.rank.device, master.data).values,
                            fixture.Expected(rule + "/" + master.name)),
              tolerance)
        << master.name;
  }
}

TEST_P(Gpt2, TenAdamWStepsMatch) { ExpectTenStepsToMatch(name(), recipe(), "adamw", tolerance()); }

INSTANTIATE_TEST_SUITE_P(
    All, Gpt2,
    ::testing::Combine(::testing::Values("gpt2", "gpt2_untied"),
                       ::testing::Values("fp32", "fp16", "fp16_autocast", "fp16_lean", "bf16")),
    [](const auto& entry) { return std::get<0>(entry.param) + "_" + std::get<1>(entry.param); });

TEST(Gpt2Optimizers, TenAdamStepsMatch) { ExpectTenStepsToMatch("gpt2", "fp32", "adam", 1e-5); }
TEST(Gpt2Optimizers, TenSgdStepsMatch) { ExpectTenStepsToMatch("gpt2", "fp32", "sgd", 1e-5); }

TEST(Gpt2Config, StartsFromTheDistributionsOfTransformers) {
  Rank rank(Json{{"model_type", "gpt2"},
                 {"n_layer", 8},
                 {"n_embd", 96},
                 {"vocab_size", 100},
                 {"n_positions", 100}});
  for (const NamedTensor& master : rank.store->Masters()) {
    const std::vector<double> values = Download(rank.device, master.data).values;
    double squares = 0;
    for (const double value : values) squares += value * value / static_cast<double>(values.size());
    double expected = master.name.ends_with("c_proj.weight") ? 0.005 : 0.02;
    if (master.shape.size() == 1) expected = master.name.ends_with("bias") ? 0 : 1;
    EXPECT_NEAR(std::sqrt(squares), expected, 0.04 * expected) << master.name;
  }
}

TEST(Gpt2Config, NamesTheKeyAndTheCause) {
  for (const auto& [changes, fault] : std::vector<std::pair<std::string, std::string>>{
           {R"({"n_head": 5})", "model.config.n_head is 5, which does not divide n_embd, 768"},
           {R"({"n_layer": -1})", "model.config.n_layer is -1, but must be a whole number"},
           {R"({"n_embd": "wide"})", R"(model.config.n_embd is "wide")"},
           {R"({"n_layers": 2})", "did you mean n_layer?"},
           {R"({"attn_pdrop": 1})", "model.config.attn_pdrop is 1"},
           {R"({"hidden_size": 24, "n_embd": 48})", "another name for n_embd"},
           {R"({"add_cross_attention": true})", "add_cross_attention is not supported"},
           {R"({"model_type": "t5"})", R"(model_type is "t5", which is not supported)"}}) {
    Json config = {{"model_type", "gpt2"}};
    config.update(Json::parse(changes));
    EXPECT_THAT(BuildModel(config), IsRefusedWith(fault));
  }
}

}  // namespace
}  // namespace halfstep::testing
