// Pretrained folders, frozen weights, adapters and exports.

#include <absl/strings/str_replace.h>

#include <fstream>

#include "tests/worker/model_fixture.h"
#include "worker/engine/parameters/export.h"

namespace halfstep::testing {
namespace {

class Tuning : public ::testing::Test {
 protected:
  Path Export(Rank& rank, DType dtype = DType::kF32) {
    Path path = folder_.path() / std::to_string(exports_++);
    Must(rank.Export(dtype, path));
    return path;
  }
  static StoredTensors WeightsIn(const Path& folder) {
    return Must(Must(ModelFolder::Find(folder, {})).OpenWeights());
  }

  // A copy of a fixture's model, with its tensors renamed. An empty name leaves one out.
  Path Rewrite(const ModelFixture& fixture, const std::function<std::string(std::string)>& rename) {
    const StoredTensors tensors = WeightsIn(fixture.folder());
    std::vector<std::string> names = tensors.Names();
    std::erase_if(names, [&](const std::string& name) { return rename(name).empty(); });
    std::vector<TensorInfo> infos(names.size());
    for (size_t i = 0; i < names.size(); ++i)
      infos[i] = {rename(names[i]), DType::kF32, Must(tensors.ShapeOf(names[i]))};
    Path path = folder_.path() / std::to_string(exports_++);
    Must(WriteModelFolder(
        path / "model.safetensors", infos,
        [&](size_t index, int64_t first, std::span<float> out) {
          return tensors.Read(names[index], first, out);
        },
        {{"config.json", Must(ReadFile(fixture.folder() / "config.json", 1 << 20))}}));
    return path;
  }

  TemporaryFolder folder_;
  int exports_ = 0;
};

TEST_F(Tuning, AnExportHasEveryTensorOfThePretrainedModelExactlyAlsoTheFrozenAndTheUnused) {
  for (const std::string& name : kFixtureModels) {
    const ModelFixture fixture(name);
    Rank rank(fixture.Spec("model {trainable: '*.0.*'}"));
    const Path exported = Export(rank);
    const StoredTensors before = WeightsIn(fixture.folder());
    const StoredTensors after = WeightsIn(exported);
    ASSERT_EQ(after.Names(), before.Names());
    for (const std::string& tensor : before.Names())
      EXPECT_EQ(ValuesOf(after, tensor), ValuesOf(before, tensor)) << tensor;
    Rank again(PretrainedSpec(exported, WithRecipe("fp32")));
    EXPECT_LT(RelativeError(fixture.Logits(again), fixture.Expected("logits")), 2e-5) << name;
  }
}

TEST_F(Tuning, AnExportInSixteenBitsIsRoundedToThem) {
  const ModelFixture fixture("qwen2");
  Rank rank(fixture.Spec(""));
  const std::vector<double> exact =
      ValuesOf(WeightsIn(fixture.folder()), "model.embed_tokens.weight");
  for (const auto& [dtype, error] : {std::pair(DType::kF16, 0x1p-11), {DType::kBF16, 0x1p-8}}) {
    EXPECT_THAT(
        RelativeError(ValuesOf(WeightsIn(Export(rank, dtype)), "model.embed_tokens.weight"), exact),
        ::testing::AllOf(::testing::Lt(error), ::testing::Gt(error / 8)));
  }
}

TEST_F(Tuning, AdaptersStartAsNothingLearnAndAreExportedMerged) {
  const ModelFixture llama("llama");
  for (const Path& base : {llama.folder(), Fixtures() / "gpt2", ModelFixture("mistral").folder(),
                           ModelFixture("qwen3").folder()}) {
    Rank plain(PretrainedSpec(base, WithRecipe("fp32")));
    Rank rank(PretrainedSpec(base, "model {lora {rank: 3 alpha: 12}} " + WithRecipe("fp32")));
    EXPECT_EQ(llama.Logits(rank), llama.Logits(plain));
    for (const NamedTensor& master : rank.store->Masters())
      EXPECT_THAT(master.name, ::testing::HasSubstr(".lora_"));
    std::vector<double> losses;
    for (int step = 1; step <= 10; ++step) {
      losses.push_back(llama.Train(rank, Attempt("fp32", 4, 4)).scores().loss_sum());
      rank.trainer.Apply(Step(step, 0.01));
    }
    EXPECT_LT(losses.back(), 0.85 * losses.front());
    Rank merged(PretrainedSpec(Export(rank), WithRecipe("fp32")));
    EXPECT_LT(RelativeError(llama.Logits(merged), llama.Logits(rank)), 1e-5);
  }
}

TEST_F(Tuning, FrozenWeightsCostNoStateAndNoProductsAndShowInTheDigest) {
  const ModelFixture fixture("gpt_neox");
  Rank whole(fixture.Spec(""));
  Rank biases(fixture.Spec("model {trainable: '*.bias'}"));
  EXPECT_LT(biases.store->bytes(), whole.store->bytes() / 3);
  EXPECT_LT(fixture.Train(biases, Attempt("fp16", 4, 4)).timings().operations(),
            0.75 * fixture.Train(whole, Attempt("fp16", 4, 4)).timings().operations());
  const uint64_t digest = Must(biases.store->Digest());
  fixture.Train(biases, Attempt("fp32", 4, 4));
  EXPECT_EQ(Must(biases.store->Digest()), digest);
  biases.device.Zero(biases.Parameters().at("embed_out.weight")->weights.Rows({0, 1}));
  EXPECT_NE(Must(biases.store->Digest()), digest);
}

TEST_F(Tuning, TheBlocksThatAreKeptAreRenumbered) {
  const ModelFixture fixture("llama");
  Rank rank(fixture.Spec("model {layers: [1]}"));
  const StoredTensors after = WeightsIn(Export(rank));
  EXPECT_EQ(ValuesOf(after, "model.layers.0.mlp.up_proj.weight"),
            ValuesOf(WeightsIn(fixture.folder()), "model.layers.1.mlp.up_proj.weight"));
  EXPECT_FALSE(after.Has("model.layers.1.mlp.up_proj.weight"));
  EXPECT_EQ(nlohmann::json::parse(rank.model->config_json)["num_hidden_layers"], 1);
}

TEST_F(Tuning, OldNamesAndAnEncoderWithoutItsHeadLoad) {
  const ModelFixture fixture("bert");
  const Path old = Rewrite(fixture, [](const std::string& name) {
    return absl::StrReplaceAll(
        name.starts_with("bert.") ? name.substr(5) : name,
        {{"LayerNorm.weight", "LayerNorm.gamma"}, {"LayerNorm.bias", "LayerNorm.beta"}});
  });
  Rank rank(PretrainedSpec(old, WithRecipe("fp32")));
  EXPECT_LT(RelativeError(fixture.Logits(rank), fixture.Expected("logits")), 2e-5);
  EXPECT_TRUE(WeightsIn(Export(rank)).Has("bert.pooler.dense.weight"));
  const Path headless = Rewrite(
      fixture, [](const std::string& name) { return name.starts_with("cls.") ? "" : name; });
  EXPECT_THAT(
      OpenModel(PretrainedSpec(headless)),
      IsRefusedWith(
          "note: model.pretrained lacks cls.predictions.transform.dense.weight and 4 more"));
}

TEST_F(Tuning, EachFaultOfAFolderHasItsOwnMessage) {
  const ModelFixture fixture("qwen2");
  const auto open = [](const Path& path, const std::string& changes = "") {
    return OpenModel(PretrainedSpec(path, changes));
  };
  const auto with = [](const char* key, int value) {
    return fmt::format("model {{config {{fields {{key: '{}' value {{number_value: {}}}}}}}}}", key,
                       value);
  };
  EXPECT_THAT(open(fixture.folder(), with("num_hidden_layers", 3)),
              IsRefusedWith("its weights lack model.layers.2."));
  EXPECT_THAT(open(fixture.folder(), with("num_hidden_layers", 1)),
              IsRefusedWith("note: model.pretrained has model.layers.1."));
  EXPECT_THAT(open(fixture.folder(), with("vocab_size", 30)),
              IsRefusedWith("is [37, 16], but the config makes that [30, 16]"));
  EXPECT_THAT(open(fixture.folder(), with("vocab_size", 40)),
              IsRefusedWith("note: the vocabulary grows from 37 to 40"));
  EXPECT_THAT(open(fixture.folder(), "model {layers: 2}"), IsRefusedWith("model.layers has 2"));
  EXPECT_THAT(open(fixture.folder(), "model {trainable: '*.bais'}"),
              IsRefusedWith("matches no parameter"));
  EXPECT_THAT(open(fixture.folder(), "model {lora {targets: 'q_porj'}}"),
              IsRefusedWith("did you mean q_proj?"));
  EXPECT_THAT(open("nobody/nothing"), IsRefusedWith("`hf download nobody/nothing"));

  const Path path = Rewrite(fixture, [](std::string name) { return name; });
  const Path weights = path / "model.safetensors";
  std::filesystem::resize_file(weights, std::filesystem::file_size(weights) - 1);
  EXPECT_THAT(open(path), IsRefusedWith("cut short before its end; download it again"));
  std::ofstream(weights) << "version https://git-lfs.github.com/spec/v1\n";
  EXPECT_THAT(open(path), IsRefusedWith("is a Git LFS pointer"));
  std::filesystem::rename(weights, path / "pytorch_model.bin");
  EXPECT_THAT(open(path), IsRefusedWith("has only pickled weights"));
  std::ofstream(path / "model.safetensors.index.json") << R"({"weight_map": {"a": "../b"}})";
  EXPECT_THAT(open(path), IsRefusedWith("files beside it"));
  std::ofstream(path / "config.json") << R"({"model_type": "qwen2", "novelty": 1})";
  EXPECT_THAT(open(path), IsRefusedWith("set it to null in model.config"));
}

TEST(Sampling, DrawsFromTheTemperedTopOfTheDistribution) {
  const ModelFixture fixture("qwen2");
  Rank rank(fixture.Spec(WithRecipe("fp32")));
  Decoder decoder(rank.device, *rank.model, *rank.UseRecipe("fp32"));
  constexpr int kDraws = 3000;
  std::map<int32_t, double> shares;
  for (uint64_t key = 0; key < kDraws; ++key)
    shares[Must(Sample(decoder, {5, 6}, {.temperature = 0.5, .top_k = 3, .key = key}))[0]] +=
        1.0 / kDraws;
  ASSERT_EQ(shares.size(), 3);
  double total = 0;
  for (const auto& [id, share] : shares) total += std::exp(2.0 * decoder.logits(0)[id]);
  for (const auto& [id, share] : shares) {
    EXPECT_NEAR(share, std::exp(2.0 * decoder.logits(0)[id]) / total, 0.03);
    EXPECT_LT(std::ranges::count_if(
                  decoder.logits(0),
                  [&, own = id](float logit) { return logit > decoder.logits(0)[own]; }),
              3);
  }
  EXPECT_EQ(Must(Sample(decoder, Ids(18, 5), {.max_tokens = 100})).size(), 3)
      << "it has 20 positions";
}

}  // namespace
}  // namespace halfstep::testing
