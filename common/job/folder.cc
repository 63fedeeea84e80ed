#include "common/job/folder.h"

#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "common/job/spec.h"
#include "common/text.h"

namespace halfstep {
namespace {

namespace pb = google::protobuf;

constexpr const char* kManifestName = "manifest.json";
constexpr int64_t kMostManifestBytes = 16 << 20;
constexpr int64_t kMostCount = int64_t{1} << 62;

bool IsSoundScaler(const v1::ScalerState& scaler) {
  const auto is_peak = [](double peak) { return peak >= 0 && std::isfinite(peak); };
  return scaler.scale() > 0 && scaler.scale() <= 0x1p127 && is_peak(scaler.recent_peak()) &&
         is_peak(scaler.earlier_peak()) && scaler.stride() >= -256 && scaler.stride() <= 256;
}

}  // namespace

bool IsSound(const v1::TrainingState& state) {
  const v1::TroubleState& trouble = state.trouble();
  const auto are_counts = [](std::initializer_list<int64_t> counts, int64_t most) {
    return std::min(counts) >= 0 && std::max(counts) <= most;
  };
  return are_counts({state.step(), state.attempt(), state.cursor(), state.stalled_attempts(),
                     trouble.first_step(), trouble.last_step(), trouble.first_cursor()},
                    kMostCount) &&
         are_counts({state.underflow_retries(), trouble.fp32_batches(), trouble.lost_batches(),
                     state.stale_validations()},
                    1 << 30) &&
         state.attempt() >= state.step() && state.cursor() >= state.step() &&
         IsSoundScaler(state.scaler()) &&
         (!state.has_wire_scaler() || IsSoundScaler(state.wire_scaler()));
}

Status CheckManifest(v1::Manifest& manifest) {
  HS_ASSIGN_OR_RETURN(*manifest.mutable_spec(), ResolveSpec(manifest.spec()));
  if (manifest.format_version() < 1 || manifest.shards().empty() || manifest.state().step() < 1 ||
      !IsSound(manifest.state())) {
    return Invalid("a value is missing or out of range");
  }
  for (const v1::Shard& shard : manifest.shards()) {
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

StatusOr<v1::Manifest> ReadManifest(const Path& checkpoint) {
  const Path path = checkpoint / kManifestName;
  const auto damaged = [&](std::string_view why) {
    return Error(StatusCode::kDataLoss, "{} is damaged: {}", path.string(), why);
  };
  StatusOr<std::string> text = ReadFile(path, kMostManifestBytes);
  if (absl::IsNotFound(text.status()) || absl::IsInvalidArgument(text.status())) {
    return Error(StatusCode::kDataLoss, "{}", Message(text.status()));
  }
  HS_RETURN_IF_ERROR(text.status());
  if (text->starts_with(kByteOrderMark)) text->erase(0, kByteOrderMark.size());

  v1::Manifest manifest;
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
  if (const Status values = CheckManifest(manifest); !values.ok()) return damaged(Message(values));
  return manifest;
}

Status WriteManifest(const Path& checkpoint, const v1::Manifest& manifest) {
  pb::util::JsonPrintOptions options;
  options.add_whitespace = true;
  options.preserve_proto_field_names = true;
  options.always_print_primitive_fields = true;
  std::string text;
  if (const auto printed = pb::util::MessageToJsonString(manifest, &text, options); !printed.ok()) {
    return Error(StatusCode::kInternal, "cannot write a manifest: {}", printed.ToString());
  }
  return WriteFileAtomically(checkpoint / kManifestName, text);
}

}  // namespace halfstep
