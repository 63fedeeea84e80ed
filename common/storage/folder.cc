#include "common/storage/folder.h"

#include <google/protobuf/util/json_util.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "common/checksum.h"
#include "common/json_text.h"
#include "common/spec/spec.h"
#include "common/text.h"

namespace halfstep {
namespace {

namespace pb = google::protobuf;

constexpr const char* kChecksumKey = "manifest_xxh3";
constexpr int64_t kMaxManifestBytes = 16 << 20;
constexpr int64_t kMaxCount = int64_t{1} << 62;

bool IsSoundScaler(const store::v1::ScalerState& scaler) {
  const auto is_peak = [](double peak) { return peak >= 0 && std::isfinite(peak); };
  return scaler.scale() > 0 && scaler.scale() <= 0x1p127 && is_peak(scaler.recent_peak()) &&
         is_peak(scaler.earlier_peak()) && scaler.stride() >= -256 && scaler.stride() <= 256;
}

// Of the values and not the text, so that a manifest may be reformatted.
std::string ChecksumOfManifest(nlohmann::json manifest) {
  manifest.erase(kChecksumKey);
  return ChecksumOf(manifest.dump());
}

// By its first line, which for a job is the event that queued it.
bool IsJobsHistory(const Path& path) {
  const StatusOr<File> file = File::OpenToRead(path);
  const std::string head = file.ok() ? file->Head(4096).value_or("") : "";
  const StatusOr<nlohmann::json> first = ParseJsonObject(head.substr(0, head.find('\n')));
  return first.ok() && first->contains("time") &&
         (*first).value("event", nlohmann::json()) == "state";
}

}  // namespace

bool IsSound(const store::v1::TrainingState& state) {
  const store::v1::FaultEpisode& trouble = state.trouble();
  const auto are_counts = [](std::initializer_list<int64_t> counts, int64_t most) {
    return std::min(counts) >= 0 && std::max(counts) <= most;
  };
  const store::v1::SpikeEpisode& episode = state.spikes().episode();
  return are_counts(
             {state.spikes().steps(), episode.first_step(), episode.first_cursor(),
              episode.end_cursor(), episode.high_steps(), episode.calm_steps(), episode.skips(),
              state.step(), state.attempt(), state.cursor(), state.stalled_attempts(),
              trouble.first_step(), trouble.last_step(), trouble.first_cursor()},
             kMaxCount) &&
         are_counts({state.underflow_retries(), trouble.fp32_batches(), trouble.lost_batches(),
                     state.stale_validations()},
                    1 << 30) &&
         state.attempt() >= state.step() && state.cursor() >= state.step() &&
         IsSoundScaler(state.scaler()) &&
         (!state.has_wire_scaler() || IsSoundScaler(state.wire_scaler()));
}

Status CheckManifest(store::v1::Manifest& manifest) {
  HS_ASSIGN_OR_RETURN(*manifest.mutable_spec(), ResolveSpec(manifest.spec()));
  if (manifest.format_version() < 1 || manifest.shards().empty() || manifest.state().step() < 1 ||
      !IsSound(manifest.state())) {
    return Invalid("a value is missing or out of range");
  }
  for (const store::v1::Shard& shard : manifest.shards()) {
    if (Path(shard.file()).has_parent_path()) return Invalid("a shard lies outside the folder");
  }
  return OkStatus();
}

std::optional<int64_t> JobFolder::StepOf(std::string_view name) {
  int64_t step = 0;
  const std::string_view digits = name.substr(name.find('-') + 1);
  std::from_chars(digits.begin(), digits.end(), step);
  return step > 0 && name == fmt::format("step-{}", step) ? std::optional(step) : std::nullopt;
}

StatusOr<store::v1::Manifest> ReadManifest(const Path& checkpoint) {
  const Path path = checkpoint / kManifestName;
  const auto damaged = [&](std::string_view why) {
    return Error(StatusCode::kDataLoss, "{} is damaged: {}", path.string(), why);
  };
  StatusOr<std::string> text = ReadFile(path, kMaxManifestBytes);
  if (absl::IsNotFound(text.status()) || absl::IsInvalidArgument(text.status())) {
    return Error(StatusCode::kDataLoss, "{}", Message(text.status()));
  }
  HS_RETURN_IF_ERROR(text.status());
  *text = std::string(WithoutByteOrderMark(*text));

  store::v1::Manifest manifest;
  pb::util::JsonParseOptions options;
  options.ignore_unknown_fields = true;  // So that a later format gets as far as its version.
  if (!pb::util::JsonStringToMessage(*text, &manifest, options).ok()) {
    return damaged("it is not a manifest in JSON");
  }
  if (manifest.format_version() > kCheckpointFormatVersion) {
    return Error(StatusCode::kFailedPrecondition,
                 "{} has format {}, but this release reads up to {}; use a later Halfstep",
                 path.string(), manifest.format_version(), kCheckpointFormatVersion);
  }
  if (manifest.format_version() >= 3 || !manifest.manifest_xxh3().empty()) {
    const StatusOr<nlohmann::json> json = ParseJsonObject(*text);
    if (!json.ok() || ChecksumOfManifest(*json) != manifest.manifest_xxh3())
      return damaged("its values are not those that it was written with");
  }
  if (const Status values = CheckManifest(manifest); !values.ok()) return damaged(Message(values));
  return manifest;
}

Status WriteManifest(const Path& checkpoint, const store::v1::Manifest& manifest) {
  pb::util::JsonPrintOptions options;
  options.add_whitespace = true;
  options.preserve_proto_field_names = true;
  options.always_print_primitive_fields = true;
  std::string text;
  if (const auto printed = pb::util::MessageToJsonString(manifest, &text, options); !printed.ok()) {
    return Error(StatusCode::kInternal, "cannot write a manifest: {}", printed.ToString());
  }
  auto json = nlohmann::ordered_json::parse(text);
  json[kChecksumKey] = ChecksumOfManifest(nlohmann::json::parse(json.dump()));
  return WriteFileAtomically(checkpoint / kManifestName, json.dump(1) + "\n");
}

Status CheckFolderIsFree(const JobFolder& folder) {
  if (IsJobsHistory(folder.history())) return OkStatus();
  std::vector<Path> taken = {folder.history(), folder.staging(), folder.trash(),
                             folder.hypotheses(), folder.remote_inputs()};
  // People copy a checkpoint here to branch from it. Other trainers use these names too.
  for (const std::string& name :
       ListFolder(folder.checkpoints()).value_or(std::vector<std::string>())) {
    std::error_code error;
    if (JobFolder::StepOf(name) &&
        !std::filesystem::exists(folder.checkpoints() / name / kManifestName, error))
      taken.push_back(folder.checkpoints() / name);
  }
  for (const Path& path : taken) {
    if (std::error_code error;
        std::filesystem::exists(std::filesystem::symlink_status(path, error)))
      return Invalid(
          "{} is not Halfstep's, and a job there would replace it; move it or use a new folder",
          path.lexically_normal().string());
  }
  return OkStatus();
}

}  // namespace halfstep
