// `halfstep generate`.

#include <absl/strings/str_split.h>
#include <unistd.h>

#include "cli/commands/commands.h"
#include "cli/commands/flags.h"
#include "cli/local/prober.h"
#include "cli/render/display.h"
#include "common/storage/model_files.h"
#include "common/text.h"
#include "common/text_reader.h"

namespace halfstep::cli {
namespace {

struct GenerateOptions {
  ProbeOptions probe;
  std::vector<std::string> prompts;
  std::string input;  // A file of prompts, or "-".
  std::optional<int> tokens;
  std::optional<double> temperature;
  std::optional<int> top_k;
  bool chat = false;
};

constexpr int64_t kMaxInputBytes = 256 << 20;
// In one probe, for which the model is loaded anew.
constexpr int kMaxPromptsAtOnce = 2000;
constexpr size_t kMaxBytesAtOnce = 512 << 10;

StatusOr<std::vector<std::string>> ReadPrompts(const GenerateOptions& options) {
  if (options.input.empty())
    return options.prompts.empty() ? std::vector<std::string>{""} : options.prompts;
  const Path path = options.input == "-" ? "/dev/stdin" : options.input;
  const StatusOr<std::string> text = ReadTextOrPipe(path, kMaxInputBytes);
  if (!text.ok()) return Invalid("--input: {}", Message(text.status()));
  std::vector<std::string> lines = absl::StrSplit(*text, '\n');
  if (lines.back().empty()) lines.pop_back();
  for (size_t i = 0; i < lines.size(); ++i) {
    if (lines[i].find('\0') != std::string::npos)
      return Invalid(
          "--input: line {} has zero bytes, as UTF-16 with no byte order mark has; save the file "
          "as UTF-8",
          i + 1);
    if (!IsUtf8(lines[i]) || lines[i].size() > kMaxBytesAtOnce)
      return Invalid("--input: line {} is not UTF-8, or has over 512 KiB", i + 1);
  }
  return lines;
}

void ShowAnswers(const v1::SampleSpec& sample, const v1::Generated& generated, bool json) {
  for (int i = 0; i < std::min(sample.prompts_size(), generated.texts_size()); ++i) {
    const std::string whole = (generated.continues() ? sample.prompts(i) : "") + generated.texts(i);
    Print((json ? Dump({{"prompt", sample.prompts(i)}, {"text", generated.texts(i)}})
           : isatty(STDOUT_FILENO) != 0 ? PrintableLines(whole)
                                        : whole) +
          "\n");
  }
}

Status Answer(const GlobalOptions& global, const GenerateOptions& options, Prober& prober,
              v1::Probe probe) {
  HS_ASSIGN_OR_RETURN(const std::vector<std::string> prompts, ReadPrompts(options));
  v1::SampleSpec& sample = *probe.mutable_generate();
  if (options.tokens) sample.set_tokens(*options.tokens);
  if (options.temperature) sample.set_temperature(*options.temperature);
  if (options.top_k) sample.set_top_k(*options.top_k);
  sample.set_chat(options.chat);

  const int max_prompts =
      std::clamp((1 << 18) / std::max(1, options.tokens.value_or(100)), 1, kMaxPromptsAtOnce);
  for (size_t next = 0; next < prompts.size();) {
    sample.clear_prompts();
    for (size_t bytes = 0;
         next < prompts.size() && sample.prompts_size() < max_prompts && bytes < kMaxBytesAtOnce;
         bytes += prompts[next++].size())
      sample.add_prompts(prompts[next]);
    HS_ASSIGN_OR_RETURN(const v1::ProbeResult result, prober.Run(probe));
    ShowAnswers(sample, result.generated(), global.json);
    if (next == prompts.size() && result.generated().continues() && result.generated().can_chat())
      Remark(
          "this model has a chat template; add --chat to have it answer, and not continue, a "
          "prompt");
  }
  return OkStatus();
}

Status RunGenerate(const GlobalOptions& global, const GenerateOptions& options) {
  if (std::optional<ClusterJob> named = FindClusterJob(global, options.probe)) {
    HS_ASSIGN_OR_RETURN(v1::Probe probe, named->prober.PrepareForJob(named->job));
    return Answer(global, options, named->prober, std::move(probe));
  }
  ProbeOptions model = options.probe;
  model.job = ModelIn(model.job);
  HS_ASSIGN_OR_RETURN(Prober prober, OpenProber(global, model));
  std::error_code error;
  const bool is_job =
      std::filesystem::exists(model.job, error) && !std::filesystem::is_directory(model.job, error);
  HS_ASSIGN_OR_RETURN(v1::Probe probe, is_job ? prober.Prepare() : prober.PrepareForModel());
  if (!probe.spec().model().has_pretrained() && probe.checkpoint().empty())
    return Invalid("{} has no trained weights; name a model's folder, or add --checkpoint",
                   model.job);
  return Answer(global, options, prober, std::move(probe));
}

void AddPrompts(CLI::App& generate, GenerateOptions& options) {
  generate.add_option("PROMPT,--prompt", options.prompts,
                      "Texts to continue, translate, fill in or classify");
  generate.add_option("--input", options.input, "A prompt on each line; - for standard input")
      ->type_name("FILE")
      ->excludes("--prompt");
  generate.add_option("--tokens", options.tokens, "The most new tokens; default 100")
      ->type_name("N");
  generate
      .add_option("--temperature", options.temperature,
                  "The sampling temperature; default 0, which is greedy, or 1 with --top-k")
      ->type_name("T");
  generate.add_option("--top-k", options.top_k, "Draw among this many likeliest tokens")
      ->type_name("K");
  generate.add_flag("--chat", options.chat, "Each prompt is a user's turn in the chat template");
  for (const auto& [flag, key, help] :
       {std::tuple("--seed", "seed", "The random seed for sampling"),
        {"--beam-size", "validate.beam_size", "Beams in the search for a translation"},
        {"--length-penalty", "validate.length_penalty",
         "A beam's score is divided by its length to this power"}}) {
    const auto set = [&options, name = key](const std::string& value) {
      options.probe.overrides.push_back(fmt::format("{}={}", name, value));
    };
    generate.add_option_function<std::string>(flag, set, help)->type_name("N");
  }
}

}  // namespace

void AddGenerateCommand(CommandRegistry& registry) {
  const auto [command, options] =
      registry.Add("generate", "Continue, translate, fill in or classify prompts", &RunGenerate);
  AddProbeFlags(registry, command, options.probe);
  command.get_option("JOB")->description(
      "A model's folder or its name on the hub; a job's name or its run folder; or a job file");
  AddPrompts(command, options);
}

}  // namespace halfstep::cli
