#include "worker/runtime/workload.h"

#include "common/job/json.h"
#include "worker/data/random_tokens.h"
#include "worker/data/text_windows.h"
#include "worker/models/architectures.h"

namespace halfstep {
namespace {

constexpr int64_t kLongestDefaultSequence = 1024;
constexpr int64_t kMostTokensPerPass = 1 << 24;  // Up to here a float counts hits exactly.

StatusOr<int32_t> ChooseSequenceLength(const v1::JobSpec& spec, const Model& model) {
  const int32_t length =
      spec.data().has_sequence_length()
          ? spec.data().sequence_length()
          : static_cast<int32_t>(std::min(model.positions, kLongestDefaultSequence));
  if (length > model.positions) {
    return Invalid(
        "data.sequence_length is {}, but the model has {} positions; lower it or set "
        "model.config.{}",
        length, model.positions, model.positions_key);
  }
  if (const int64_t micro_size = spec.batch().micro_size();
      micro_size * length > kMostTokensPerPass) {
    return Invalid("batch.micro_size is {}, which puts over {} tokens in one pass; lower it",
                   micro_size, kMostTokensPerPass);
  }
  return length;
}

Status OpenData(const v1::JobSpec& spec, const Sandbox& sandbox, Workload& workload) {
  const auto open = [&](const char* key, const auto& patterns) {
    return OpenTextWindows({key,
                            sandbox,
                            {patterns.begin(), patterns.end()},
                            workload.sequence_length,
                            workload.model->vocabulary});
  };
  if (spec.data().train().empty()) {
    workload.train = std::make_unique<RandomTokens>(
        std::vector<int64_t>(spec.batch().size(), workload.sequence_length),
        workload.model->vocabulary);
  } else {
    HS_ASSIGN_OR_RETURN(workload.train, open("data.train", spec.data().train()));
  }
  if (spec.data().valid().empty()) return OkStatus();
  HS_ASSIGN_OR_RETURN(workload.valid, open("data.valid", spec.data().valid()));
  return OkStatus();
}

}  // namespace

StatusOr<Workload> Workload::Load(Device& device, const v1::JobSpec& spec, const Sandbox& sandbox) {
  HS_RETURN_IF_ERROR(
      Annotate(device.backend().AllowTf32(spec.precision().tf32()), "precision.tf32"));
  Workload workload;
  HS_ASSIGN_OR_RETURN(workload.model, BuildModel(nlohmann::json(ToJson(spec.model().config()))));
  HS_ASSIGN_OR_RETURN(workload.sequence_length, ChooseSequenceLength(spec, *workload.model));
  HS_RETURN_IF_ERROR(OpenData(spec, sandbox, workload));
  HS_ASSIGN_OR_RETURN(workload.store, ParameterStore::Create(device, *workload.model, spec));
  workload.trainer = std::make_unique<Trainer>(device, *workload.model, *workload.store, spec);
  HS_RETURN_IF_ERROR(
      Annotate(device.status(), "no room for what precision.reduce and reduce_check need"));
  return workload;
}

}  // namespace halfstep
