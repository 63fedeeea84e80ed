#include "common/spec/job_file.h"

#include <absl/strings/str_replace.h>

#include "common/spec/changes.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace halfstep {
namespace {

using testing::IsRefusedWith;
using testing::Must;

const std::string kJob = R"(name: tale
model:
  config: {model_type: gpt2, n_layer: 2}
data:
  train: [a.txt]
steps: 2000
optimizer: {kind: adamw, lr: 0.001, weight_decay: 0.1}
)";

class JobFileTest : public ::testing::Test {
 protected:
  StatusOr<JobFile> Read(const std::string& text, const std::vector<std::string>& overrides = {}) {
    return ReadJobFile(folder_.Write("job.yaml", text), overrides);
  }
  std::vector<std::string> ChangesFromPlain(const std::string& text,
                                            const std::vector<std::string>& overrides = {}) {
    return DescribeChanges(Must(Read(kJob)).spec, Must(Read(text, overrides)).spec);
  }
  static std::string With(const char* from, const char* to) {
    return absl::StrReplaceAll(kJob, {{from, to}});
  }

  testing::TemporaryFolder folder_;
};

TEST_F(JobFileTest, FilesAsPeopleSaveThemGiveTheSameJob) {
  std::string utf16 = "\xff\xfe";
  for (const char letter : kJob) utf16 += {letter, '\0'};
  for (const std::string& text :
       {"\ufeff" + kJob,
        "\ufeff\ufeff" + kJob,
        With("steps", "\ufeffsteps"),
        utf16,
        With("\n", "\r\n"),
        With("\n", "\r"),
        With("\n", "  \n\n"),
        "---\n# note\n" + kJob + "...\n---\n",
        kJob.substr(0, kJob.size() - 1),
        With("0.001", "1e-3"),
        With("0.001", "'1E-3'"),
        With("2000", "2e3"),
        With("2000", "2_000"),
        With("steps", "Steps"),
        With("n_layer", "N_LAYER"),
        With("weight_decay", "weightDecay"),
        With("[a.txt]", "a.txt"),
        With("kind: adamw", "<<: {kind: adamw, lr: 5}"),
        kJob + "precision:\n",
        std::string(
            "{\n\t\"name\": "
            "\"tale\",\n\t\"model\":{\"config\":{\"model_type\":\"gpt2\",\"n_layer\":2}},\n"
            "\t\"data\": {\"train\": [\"a.txt\"]}, \"steps\": \"2000\",\n"
            "\t\"optimizer\": {\"kind\": \"adamw\", \"lr\": 1e-3, \"weight_decay\": 0.1}\n}")}) {
    SCOPED_TRACE(text);
    EXPECT_THAT(ChangesFromPlain(text), ::testing::IsEmpty());
    EXPECT_THAT(DescribeChanges(Must(Read(kJob)).spec, Must(ParseJobText(text, {}, "job")).spec),
                ::testing::IsEmpty());
  }
}

TEST_F(JobFileTest, JsonMayEscapeAnyCharacter) {
  const std::string json =
      R"({"name": "\ud83d\uDE00 \u00e9 \\ud83d\/", "model": {"config": {"model_type": "gpt2"}},
                               "data": {"train": "a"}, "steps": 1})";
  EXPECT_EQ(Must(Read(json)).spec.name(), "😀 é \\ud83d/");
}

TEST_F(JobFileTest, NamesTheLineTheKeyAndTheCause) {
  for (const auto& [text, fault] : std::vector<std::pair<std::string, std::string>>{
           {With("optimizer", "optimiser"),
            "line 7: optimiser is not a known key; did you mean optimizer?"},
           {With("lr:", "rate:"), "optimizer.rate is not a known key; use one of: kind, lr,"},
           {With("2000", "many"), "line 6: steps is \"many\", but must be a whole number"},
           {With("2000", "1.5"), "must be a whole number"},
           {With("2000", "-5"), "steps is -5"},
           {With("0.001", ".nan"), "optimizer.lr is \".nan\", but must be a finite number"},
           {With("0.001", "[1]"), "optimizer.lr is a list"},
           {With("a.txt", "caf\xe9.txt"), "data.train is not UTF-8"},
           {With("  train", "\ttrain"), "not tabs"},
           {"```yaml\n" + kJob + "```\n", "Markdown fence"},
           {"name:\xc2\xa0x\n" + kJob, "no-break spaces"},
           {With("steps: 2000\n", ""), "steps is required"},
           {kJob + "batch: 12\n", "batch is \"12\", but must be a mapping"},
           {kJob + "batch: {size: 99999999999}\n", "fits in 32 bits"},
           {kJob + "STEPS: 1\n", "line 8: the key STEPS is repeated"},
           {kJob + "---\nsteps: 1", "a second document"},
           {"\xff\xfes", "UTF-16 that ends within a character"},
           {"\xff\xfe\x3d\xd8xx", "UTF-16 with half of a character"},
           {"# nothing\n", "it is empty"},
           {"just words", "it is not a job"},
           {kJob + "schedule.kind: cosine", "a file nests its keys"},
           {",", "this is not YAML"}}) {
    EXPECT_THAT(Read(text), IsRefusedWith(fault));
  }
}

TEST_F(JobFileTest, RunawayFilesAreRefused) {
  std::string laughs = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n";
  for (int level = 1; level < 12; ++level) {
    laughs += fmt::format("a{0}: &a{0} [*a{1}, *a{1}, *a{1}, *a{1}, *a{1}, *a{1}, *a{1}, *a{1}]\n",
                          level, level - 1);
  }
  EXPECT_THAT(Read(laughs), IsRefusedWith("aliases"));
  EXPECT_THAT(Read("a: &a [*a]"), IsRefusedWith("alias refers to the value that it is inside"));
  EXPECT_THAT(Read("a: " + std::string(500'000, '[')), IsRefusedWith("nesting is deeper"));
  EXPECT_THAT(Read(kJob + std::string(1 << 20, '#')),
              IsRefusedWith("larger than the limit of 1.0 MiB"));
}

TEST_F(JobFileTest, SetReplacesAddsAndRemovesKeys) {
  EXPECT_THAT(ChangesFromPlain(kJob, {"steps=5", "batch={size: 4}", "model.config.n_layer=3",
                                      "optimizer.lr=null", "data.valid=[b=c]"}),
              ::testing::ElementsAre("batch.size: unset -> 4", R"(data.valid: [] -> ["b=c"])",
                                     "model.config.n_layer: 2 -> 3", "optimizer.lr: 0.001 -> unset",
                                     "steps: 2000 -> 5"));
  EXPECT_THAT(Read(kJob, {"steps"}), IsRefusedWith("write KEY=VALUE"));
  EXPECT_THAT(Read(kJob, {"steps.x=1"}), IsRefusedWith("holds a value"));
  EXPECT_THAT(Read(kJob, {"step=1"}),
              IsRefusedWith("--set step is not a known key; did you mean steps?"));
  EXPECT_EQ(Message(ParseJobText(R"({"batch_size": 8})", {}, "job").status()),
            "batch_size is not a known key; did you mean batch.size?");
  EXPECT_THAT(
      ParseJobText("steps: 1\nclip_norm: 2", {}, "job"),
      IsRefusedWith("line 2: clip_norm is not a known key; did you mean optimizer.clip_norm?"));
}

TEST_F(JobFileTest, SettingAKindDropsTheFilesKeysForTheOldOneButNotTheCommandLines) {
  const std::string text = With("lr:", "beta1: 0.8, lr:");
  EXPECT_THAT(Must(Read(text, {"optimizer.kind=sgd"})).notes,
              ::testing::ElementsAre(::testing::HasSubstr("optimizer.beta1 is left out")));
  EXPECT_THAT(Read(text, {"optimizer.kind=sgd", "optimizer.beta2=0.5"}),
              IsRefusedWith("optimizer.beta2 has no effect"));
}

}  // namespace
}  // namespace halfstep
