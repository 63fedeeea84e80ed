// Faster ways to run a model, each against the plain way: stacked products, packed weights and AMX.

#include "kernels/cpu/method.h"
#include "tests/kernels/amx_model.h"
#include "tests/worker/model_fixture.h"
#include "tests/worker/small_job.h"

namespace halfstep::testing {
namespace {

// Matrices lie end to end only if their rows are a multiple of 64.
const nlohmann::json kStackableLlama = {
    {"model_type", "llama"},   {"num_hidden_layers", 2},   {"hidden_size", 40},
    {"head_dim", 32},          {"num_attention_heads", 4}, {"num_key_value_heads", 2},
    {"intermediate_size", 64}, {"vocab_size", 23},         {"max_position_embeddings", 20},
    {"initializer_range", 0.2}};

// Freezes the parameters whose names end in one of `endings`, before the store lays them out.
Rank WithFrozen(const std::vector<std::string>& endings, const std::string& recipe) {
  ModelSource source{.model = Must(BuildModel(kStackableLlama)),
                     .weights = WeightSource(ResolvedSpecWith("").seed())};
  for (Parameter* parameter : source.model->parameters()) {
    parameter->frozen = std::ranges::any_of(endings, [&](const std::string& ending) {
      return parameter->name.ends_with(ending + ".weight");
    });
  }
  return {std::move(source), ResolvedSpecWith(WithRecipe(recipe)),
          std::make_unique<Device>(cpu::MakeBackend(2))};
}

int64_t KernelsIn(Rank& rank, const worker::v1::TrainTask& task) {
  const int64_t before = rank.device.activity();
  TrainAlone(rank, task);
  return rank.device.activity() - before;
}

TEST(StackedProducts, GiveTheGradientsOfSeparateOnes) {
  const worker::v1::TrainTask task = Attempt("fp32", 7, 3);
  Rank stacked = WithFrozen({}, "fp32");
  const int64_t kernels = KernelsIn(stacked, task);
  // A frozen matrix parts it from its neighbours.
  for (const std::vector<std::string>& frozen :
       {std::vector<std::string>{"q_proj", "up_proj"}, {"k_proj", "gate_proj"}}) {
    Rank apart = WithFrozen(frozen, "fp32");
    EXPECT_GT(KernelsIn(apart, task), kernels);
    for (const auto& [name, parameter] : apart.Parameters()) {
      if (parameter->frozen) continue;
      EXPECT_LT(RelativeError(Download(stacked.device, stacked.Parameters()[name]->gradient).values,
                              Download(apart.device, parameter->gradient).values),
                1e-5)
          << name;
    }
  }
}

class OtherUnits : public ::testing::Test {
 protected:
  void SetUp() override {
    if (const char* obstacle = AsIfAmx::Obstacle()) GTEST_SKIP() << obstacle;
  }
  const AsIfAmx amx_;
};

TEST_F(OtherUnits, PackedWeightsChangeNoBitAndKeepWithinTheirLimit) {
  for (const char* recipe : {"fp16", "bf16"}) {
    Rank rank = WithFrozen({"_proj", "lm_head"}, recipe);
    PackedWeights& packed = rank.store->packed();
    const auto result = [&] {
      const worker::v1::Trained trained = TrainAlone(rank, Attempt(recipe, 7, 4));
      return std::pair(trained.scores().loss_sum(), trained.grad_norm());
    };
    const auto plain = result();
    EXPECT_EQ(packed.bytes(), 0);
    packed.Reset(1 << 30);
    EXPECT_EQ(result(), plain);
    const int64_t all = packed.bytes();
    EXPECT_EQ(result(), plain);
    EXPECT_EQ(packed.bytes(), all);
    packed.Reset(all / 2);
    EXPECT_EQ(result(), plain);
    EXPECT_THAT(packed.bytes(), ::testing::AllOf(::testing::Gt(0), ::testing::Le(all / 2)));
  }
}

TEST_F(OtherUnits, ADamagedPackedCopyShowsAsDrift) {
  Rank rank = WithFrozen({"o_proj"}, "bf16");
  PackedWeights& packed = rank.store->packed();
  packed.Reset(1 << 30);
  TrainAlone(rank, Attempt("bf16", 2, 2));
  EXPECT_EQ(Must(packed.Drift()), 0);
  const Tensor& matrix = rank.Parameters()["model.layers.0.self_attn.o_proj.weight"]->weights;
  *const_cast<std::byte*>(packed.Find(matrix, /*transposed=*/true)) ^= std::byte{1};
  EXPECT_NE(Must(packed.Drift()), 0);
}

TEST_F(OtherUnits, ModelsOnAmxMatchTransformers) {
  for (const char* name : {"llama", "bart"}) {
    const ModelFixture fixture(name);
    Rank rank(fixture.Spec(""));
    fixture.ExpectLossAndGradients(rank, 2e-2);
  }
}

}  // namespace
}  // namespace halfstep::testing
