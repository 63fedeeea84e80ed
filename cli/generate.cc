// `halfstep generate`.

#include <absl/strings/str_split.h>
#include <unistd.h>

#include "cli/display.h"
#include "cli/prober.h"
#include "common/spec/json.h"
#include "common/text.h"
#include "common/text_reader.h"

namespace halfstep::cli {
namespace {

constexpr int64_t kMaxInputBytes = 256 << 20;
// In one probe, for which the model is loaded anew.
constexpr int kMaxPromptsAtOnce = 2000;
constexpr size_t kMaxBytesAtOnce = 512 << 10;

StatusOr<std::vector<std::string>> ReadPrompts(const Arguments& arguments) {
  if (arguments.input.empty())
    return arguments.prompts.empty() ? std::vector<std::string>{""} : arguments.prompts;
  const Path path = arguments.input == "-" ? "/dev/stdin" : arguments.input;
  std::error_code error;
  const StatusOr<std::string> text =
      std::filesystem::is_regular_file(path, error) && arguments.input != "-"
          ? ReadText(path, kMaxInputBytes)
          : ReadFile(path, kMaxInputBytes);
  if (!text.ok()) return Invalid("--input: {}", Message(text.status()));
  std::vector<std::string> lines = absl::StrSplit(
      text->starts_with(kByteOrderMark) ? text->substr(kByteOrderMark.size()) : *text, '\n');
  if (lines.back().empty()) lines.pop_back();
  for (size_t i = 0; i < lines.size(); ++i) {
    if (lines[i].ends_with('\r')) lines[i].pop_back();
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

}  // namespace

Status Generate(Connection* cluster, const Arguments& arguments) {
  HS_ASSIGN_OR_RETURN(const std::vector<std::string> prompts, ReadPrompts(arguments));
  std::error_code error;
  const bool is_job = std::filesystem::exists(arguments.job, error) &&
                      !std::filesystem::is_directory(arguments.job, error);
  Prober prober(cluster, arguments);
  HS_ASSIGN_OR_RETURN(v1::Probe probe, is_job ? prober.Prepare() : prober.PrepareForModel());
  if (!probe.spec().model().has_pretrained() && probe.checkpoint().empty())
    return Invalid("{} has no trained weights; name a model's folder, or add --checkpoint",
                   arguments.job);
  v1::SampleSpec& sample = *probe.mutable_generate();
  if (arguments.tokens) sample.set_tokens(*arguments.tokens);
  if (arguments.temperature) sample.set_temperature(*arguments.temperature);
  if (arguments.top_k) sample.set_top_k(*arguments.top_k);
  sample.set_chat(arguments.chat);

  const int most_prompts =
      std::clamp((1 << 18) / std::max(1, arguments.tokens.value_or(100)), 1, kMaxPromptsAtOnce);
  for (size_t next = 0; next < prompts.size();) {
    sample.clear_prompts();
    for (size_t bytes = 0;
         next < prompts.size() && sample.prompts_size() < most_prompts && bytes < kMaxBytesAtOnce;
         bytes += prompts[next++].size())
      sample.add_prompts(prompts[next]);
    HS_ASSIGN_OR_RETURN(const v1::ProbeResult result, prober.Run(probe));
    ShowAnswers(sample, result.generated(), arguments.json);
  }
  return OkStatus();
}

}  // namespace halfstep::cli
