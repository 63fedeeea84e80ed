#include "tests/fuzz/targets.h"

#include <nlohmann/json.hpp>

#include <array>
#include <stdexcept>

#include "common/safetensors.h"
#include "common/spec/job_file.h"
#include "common/spec/spec.h"
#include "common/storage/folder.h"
#include "tests/support/files.h"
#include "tests/support/status.h"
#include "worker/tokenizer/template.h"
#include "worker/tokenizer/tokenizer.h"

namespace halfstep::fuzz {
namespace {

using testing::Must;

const testing::TemporaryFolder& Scratch() {
  static const testing::TemporaryFolder folder;
  return folder;
}

bool Accepted(const Status& status, std::initializer_list<StatusCode> refusals) {
  if (!status.ok() &&
      (std::ranges::count(refusals, status.code()) == 0 || status.message().empty()))
    throw std::runtime_error("the wrong kind of refusal: " + status.ToString());
  return status.ok();
}

std::string Stored(const char* name) {
  return Must(ReadFile(testing::Fixtures() / "format_1" / name, 1 << 20));
}

bool ReadJob(std::string_view input) {
  const StatusOr<JobFile> file = ReadJobFile(Scratch().Write("job.yaml", input), {});
  if (!Accepted(file.status(), {StatusCode::kInvalidArgument})) return false;
  const StatusOr<v1::JobSpec> spec = ResolveSpec(file->spec);
  if (!Accepted(spec.status(), {StatusCode::kInvalidArgument})) return false;
  // The coordinator resolves it, and then every worker does again.
  if (Must(ResolveSpec(*spec)).DebugString() != spec->DebugString())
    throw std::runtime_error("resolving a job again changes it");
  return true;
}

std::vector<std::string> Jobs() {
  return {
      Stored("job.yaml"),
      R"({"model": {"config": {"model_type": "gpt2"}}, "data": {"train": ["a"]}, "epochs": 1.5})",
      "model: {pretrained: a/b, lora: {rank: 2}, layers: [0, 1]}\ndata: {train: 'volume:a', "
      "valid_fraction: 0.1, sequence_length: 8}\n"
      "batch: {tokens: 99}\nepochs: 2\nsample: {prompts: [a], top_k: 3, per_epoch: 2}\ncheckpoint: "
      "{average_last: 4}\n",
      "name: &n x\nmodel: {config: {model_type: gpt2}}\ndata:\n  train: [*n]\nsteps: 9\n"
      "batch: {size: 8, micro_size: 2}\nschedule: {kind: cosine, warmup_steps: 2, min_lr: 1e-5}\n"
      "loss_scale: {policy: megatron, min: 2, hysteresis: 3}\nworkers: {min: 2, stall_seconds: 9}\n"
      "precision: {recipe: fp16, reduce: exact}\ndrills:\n- {fault: forward_nan, attempts: [2, "
      "3]}\n"};
}

bool ReadCheckpoint(std::string_view input) {
  Scratch().Write("manifest.json", input);
  StatusOr<store::v1::Manifest> manifest = ReadManifest(Scratch().path());
  if (!Accepted(manifest.status(), {StatusCode::kDataLoss, StatusCode::kFailedPrecondition}))
    return false;
  Must(CheckManifest(*manifest));
  return true;
}

bool ReadTensors(std::string_view input) {
  const StatusOr<SafetensorsReader> reader =
      SafetensorsReader::Open(Scratch().Write("shard", input));
  if (!Accepted(reader.status(), {StatusCode::kDataLoss})) return false;
  for (const auto& [name, entry] : reader->entries()) {
    int64_t left = entry.info.bytes();
    Must(reader->Read(entry, [&](int64_t /*offset*/, std::span<const std::byte> bytes) {
      left -= std::ssize(bytes);
      return OkStatus();
    }));
    if (left != 0) throw std::runtime_error("a tensor's bytes do not match its shape");
  }
  return true;
}

bool ReadTokenizer(std::string_view input) {
  const StatusOr<text::Tokenizer> tokenizer = text::Tokenizer::Parse(input);
  if (!Accepted(tokenizer.status(), {StatusCode::kInvalidArgument})) return false;
  std::vector<int32_t> ids;
  const Status encoded =
      text::Encoder(*tokenizer).Encode("The  Gr\u00f6\u00dfe, 16\n<s>\U0001f680", ids);
  if (!ids.empty() && (std::ranges::min(ids) < 0 || std::ranges::max(ids) >= tokenizer->size()))
    throw std::runtime_error("an id is out of range");
  tokenizer->Decode(ids);
  return Accepted(encoded, {StatusCode::kInvalidArgument});
}

std::string StoredText(const char* name) {
  return Must(ReadFile(testing::Fixtures() / "text" / name, 1 << 20));
}

bool RenderTemplate(std::string_view input) {
  const StatusOr<text::Template> parsed = text::Template::Parse(input);
  if (!Accepted(parsed.status(), {StatusCode::kInvalidArgument})) return false;
  const auto chat = nlohmann::ordered_json::parse(
      R"({"messages": [{"role": "user", "content": "a"}], "tools": null})");
  return Accepted(parsed->Render(chat).status(), {StatusCode::kInvalidArgument});
}

std::vector<std::string> Templates() {
  const auto of = [](const char* name) -> std::string {
    return nlohmann::json::parse(StoredText(name))["chat_template"];
  };
  return {of("chatml/tokenizer_config.json"), of("llama_3/tokenizer_config.json")};
}

constexpr std::array kTargets = {
    Target{"job_file", ReadJob, Jobs},
    Target{"manifest", ReadCheckpoint,
           [] { return std::vector{Stored("checkpoints/step-3/manifest.json")}; }},
    Target{"safetensors", ReadTensors,
           [] { return std::vector{Stored("checkpoints/step-3/shard-00000.safetensors")}; }},
    Target{"tokenizer", ReadTokenizer,
           [] {
             return std::vector{StoredText("bert/tokenizer.json"),
                                StoredText("others/tokenizer.json")};
           }},
    Target{"chat_template", RenderTemplate, Templates},
    Target{"worker_messages", PlayWorkers, [] { return std::vector{std::string(150, '\0')}; }}};

}  // namespace

std::span<const Target> Targets() { return kTargets; }

}  // namespace halfstep::fuzz
