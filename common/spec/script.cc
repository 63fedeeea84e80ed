#include "common/spec/script.h"

#include "common/spec/section.h"

namespace halfstep {
namespace {

struct RefusedKey {
  std::string_view key;  // One that ends with a dot stands for all the keys of a section.
  const char* why;       // Null for a key that is allowed.
};

constexpr const char* kNeedsWholeModel =
    "each worker of a script holds the whole model and its optimizer";

// The first row that fits a key holds.
constexpr std::array kRefusedKeys = {
    RefusedKey{"engine", "the script is its own worker"},
    RefusedKey{"task", "the script computes the loss"},
    RefusedKey{"preference.", "the script computes the loss"},
    RefusedKey{"model.recompute", nullptr},
    RefusedKey{"model.", "the script makes the model"},
    RefusedKey{"data.", "the script makes the data sets"},
    RefusedKey{"optimizer.lr", nullptr},
    RefusedKey{"optimizer.clip_norm", nullptr},
    RefusedKey{"optimizer.", "the script makes the optimizer"},
    RefusedKey{"priority", "the script's workers are its own, and no other job can take them"},
    RefusedKey{"label_smoothing", "the script computes the loss"},
    RefusedKey{"batch.tokens", "a script's batches are counted in samples"},
    RefusedKey{"sample.", "the script generates any text itself"},
    RefusedKey{"validate.beam_size", "the script generates any text itself"},
    RefusedKey{"validate.length_penalty", "the script generates any text itself"},
    RefusedKey{"workers.shard_optimizer", kNeedsWholeModel},
    RefusedKey{"workers.shard_copies", kNeedsWholeModel},
    RefusedKey{"workers.pipeline_stages", kNeedsWholeModel}};

void RefuseKeys(const google::protobuf::Message& message, const std::string& prefix,
                Status& status) {
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  message.GetReflection()->ListFields(message, &fields);
  for (const google::protobuf::FieldDescriptor* field : fields) {
    const std::string key = prefix + field->name();
    if (prefix.empty() && field->message_type() != nullptr && !field->is_repeated())
      RefuseKeys(message.GetReflection()->GetMessage(message, field), key + ".", status);
    const auto* row = std::ranges::find_if(kRefusedKeys, [&](const RefusedKey& refused) {
      return refused.key.ends_with('.') ? key.starts_with(refused.key) : key == refused.key;
    });
    if (row != kRefusedKeys.end() && row->why != nullptr)
      status.Update(Invalid("{} is not for a script, since {}; remove it", key, row->why));
  }
}

}  // namespace

void ResolveScript(v1::JobSpec& spec, Status& status) {
  // To write out these defaults asks for nothing.
  if (!spec.workers().shard_optimizer()) spec.mutable_workers()->clear_shard_optimizer();
  if (spec.workers().pipeline_stages() == 1) spec.mutable_workers()->clear_pipeline_stages();
  if (spec.priority() == 0) spec.clear_priority();
  RefuseKeys(spec, "", status);
  const v1::ScriptSpec& script = spec.script();
  const auto refuse_if = [&](bool holds, const char* why) {
    if (holds) status.Update(Invalid("{}", why));
  };
  refuse_if(Lowercase(spec.precision().recipe()) == "fp16_lean",
            "precision.recipe fp16_lean is not for a script, whose optimizer updates FP32 masters; "
            "use fp16");
  const std::string schedule = Lowercase(spec.schedule().kind());
  refuse_if(script.has_scheduler() &&
                (spec.schedule().warmup_steps() > 0 || spec.schedule().warmup_ratio() > 0 ||
                 (!schedule.empty() && schedule != "constant")),
            "schedule has no effect, since the script has a scheduler of its own; remove one");
  refuse_if(script.is_endless() && (spec.has_epochs() || spec.validate().has_per_epoch() ||
                                    spec.checkpoint().has_per_epoch()),
            "epochs and per_epoch need a training set that has a length; count in steps");
  refuse_if(script.exports_best() && spec.checkpoint().average_last() > 1,
            "checkpoint.average_last and load_best_model_at_end both choose the model; remove one");

  if (spec.precision().recipe().empty()) spec.mutable_precision()->set_recipe("fp16_autocast");
  Section optimizer(spec.mutable_optimizer(), "optimizer.", status);
  optimizer.Number("lr", script.lr(), kNotNegative);
  optimizer.Number("clip_norm", 0, kNotNegative);
}

}  // namespace halfstep
