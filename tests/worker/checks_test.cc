// What a replica finds out about its own state, and what its logits keep of their precision.

#include <gmock/gmock.h>

#include <cmath>

#include "tests/worker/small_job.h"

namespace halfstep::testing {
namespace {

TEST(UpdateChecks, FindAChangeToAMasterOrAMomentAndNothingElse) {
  for (const char* recipe : {"fp16", "fp16_lean"}) {
    for (size_t buffer = 0; buffer < 3; ++buffer) {
      Rank sound(kConfig, WithRecipe(recipe));
      Rank rotten(kConfig, WithRecipe(recipe));
      const auto take_step = [&](int64_t step) {
        for (Rank* rank : {&sound, &rotten}) {
          TrainAlone(*rank, Attempt(recipe, 7, 3));
          rank->trainer.Apply(Step(step, 1e-2));
          Must(rank->trainer.CheckUpdate());
        }
        return sound.store->update_check().written == rotten.store->update_check().written;
      };
      EXPECT_TRUE(take_step(1) && take_step(2));
      const Tensor state = rotten.store->StateBuffers()[buffer];
      state.data[SizeOf(state.dtype) - 1] ^= std::byte{1};  // The test's device is the CPU.
      EXPECT_FALSE(take_step(3));
      EXPECT_TRUE(rotten.store->update_check().damaged);
      EXPECT_FALSE(sound.store->update_check().damaged);
    }
  }
}

// The final norm's bias and the head share a direction, so that every logit is raised by `offset`.
// The weights are ones that FP16 holds exactly.
double LossAndGradient(const std::string& recipe, float offset, std::vector<float>& gradient) {
  nlohmann::json config = kConfig;
  config["tie_word_embeddings"] = false;
  Rank rank(config, WithRecipe(recipe));
  const std::map<std::string, Parameter*> named = rank.Parameters();
  const Tensor head = named.at("lm_head.weight")->master;
  for (int64_t token = 0; token < head.rows; ++token) head.RowAs<float>(token)[0] = offset / 32;
  named.at("transformer.ln_f.weight")->master.RowAs<float>()[0] = 0;
  named.at("transformer.ln_f.bias")->master.RowAs<float>()[0] = 32;
  rank.store->MastersChanged();
  worker::v1::TrainTask task = Attempt(recipe, 7, 7);
  task.set_loss_scale(1);
  const worker::v1::Scores scores = TrainAlone(rank, task).scores();
  const Tensor of_head = named.at("lm_head.weight")->gradient;
  gradient.assign(of_head.RowAs<float>(), of_head.RowAs<float>() + of_head.elements());
  return scores.loss_sum() / scores.weight();
}

TEST(Logits, AnOffsetThatAllShareChangesNeitherTheLossNorItsGradient) {
  for (const char* recipe : {"fp16", "fp16_autocast"}) {
    std::vector<float> expected;
    std::vector<float> actual;
    // Rounded to FP16's steps of 0.5, these logits would move the loss by about 1e-2.
    EXPECT_NEAR(LossAndGradient(recipe, 1000, actual), LossAndGradient(recipe, 0, expected), 1e-4);
    double error = 0;
    double size = 0;
    for (size_t i = 0; i < expected.size(); ++i) {
      error += std::pow(actual[i] - expected[i], 2);
      size += std::pow(expected[i], 2);
    }
    EXPECT_LT(std::sqrt(error / size), 1e-3) << recipe;
  }
}

}  // namespace
}  // namespace halfstep::testing
