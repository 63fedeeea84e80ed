#include "common/spec/amendment.h"

#include <algorithm>

#include "common/recipe.h"
#include "common/spec/combinations.h"
#include "common/spec/spec.h"
#include "common/text.h"

namespace halfstep {
namespace {

namespace pb = google::protobuf;

constexpr int kMaxResetKeys = 100;

// False if there is no such key.
bool ClearKey(const std::string& key, pb::Message& message) {
  if (auto* config = dynamic_cast<pb::Struct*>(&message)) {
    config->mutable_fields()->erase(key);
    return true;
  }
  const size_t dot = key.find('.');
  const pb::FieldDescriptor* field = message.GetDescriptor()->FindFieldByName(key.substr(0, dot));
  if (field == nullptr) return false;
  if (dot == std::string::npos) {
    message.GetReflection()->ClearField(&message, field);
    return true;
  }
  return field->message_type() != nullptr && !field->is_repeated() &&
         ClearKey(key.substr(dot + 1), *message.GetReflection()->MutableMessage(&message, field));
}

// So that a merge replaces them instead of adding to them.
void ClearListsOf(const pb::Message& set, pb::Message& message) {
  std::vector<const pb::FieldDescriptor*> fields;
  set.GetReflection()->ListFields(set, &fields);
  for (const pb::FieldDescriptor* field : fields) {
    if (field->is_map()) continue;
    if (field->is_repeated()) {
      message.GetReflection()->ClearField(&message, field);
    } else if (field->message_type() != nullptr) {
      ClearListsOf(set.GetReflection()->GetMessage(set, field),
                   *message.GetReflection()->MutableMessage(&message, field));
    }
  }
}

void ClearDependentKeys(const v1::JobSpec& set, v1::JobSpec& spec) {
  const auto changes = [](const std::string& given, const std::string& old) {
    return !given.empty() && Lowercase(given) != old;
  };
  if (changes(set.loss_scale().policy(), spec.loss_scale().policy())) spec.clear_loss_scale();
  if (changes(set.optimizer().kind(), spec.optimizer().kind()))
    spec.mutable_optimizer()->clear_weight_decay();
  const Recipe* recipe = FindRecipe(spec.precision().recipe());
  const WireFormat* wire = FindRow(kWireFormats, spec.precision().reduce());
  if (changes(set.precision().recipe(), spec.precision().recipe()) && recipe != nullptr &&
      wire != nullptr && wire->dtype == recipe->masters)
    spec.mutable_precision()->clear_reduce();
  const v1::LossScaleSpec& scale = set.loss_scale();
  const double initial = spec.loss_scale().initial();
  if ((scale.has_max() && initial > scale.max()) || (scale.has_min() && initial < scale.min()))
    spec.mutable_loss_scale()->clear_initial();
  if (set.batch().has_size() && set.batch().size() != spec.batch().size())
    spec.mutable_batch()->clear_micro_size();
  if (set.batch().has_size()) spec.mutable_batch()->clear_tokens();
  if (set.batch().has_tokens() || (spec.batch().has_tokens() && set.data().has_sequence_length())) {
    spec.mutable_batch()->clear_size();
    spec.mutable_batch()->clear_micro_size();
  }
  if (set.schedule().has_warmup_ratio()) spec.mutable_schedule()->clear_warmup_steps();
  if (set.schedule().has_warmup_steps()) spec.mutable_schedule()->clear_warmup_ratio();
  const v1::ModelSpec& model = set.model();
  if ((model.has_pretrained() && model.pretrained() != spec.model().pretrained()) ||
      (model.has_revision() && model.revision() != spec.model().revision()))
    spec.mutable_model()->clear_commit();
  if (set.has_steps()) spec.clear_epochs();
  if (set.has_epochs()) spec.clear_steps();
}

}  // namespace

StatusOr<v1::JobSpec> Amend(v1::JobSpec spec, const v1::Amendment& amendment) {
  if (amendment.reset_size() > kMaxResetKeys)
    return Invalid("reset lists {} keys; the limit is {}", amendment.reset_size(), kMaxResetKeys);
  if (amendment.set().has_script() || std::ranges::any_of(amendment.reset(), [](const auto& key) {
        return key.starts_with("script");
      }))
    return Invalid("script describes what a script has in hand, and cannot be set");
  ClearDependentKeys(amendment.set(), spec);
  for (const std::string& key : amendment.reset()) {
    if (!ClearKey(key, spec)) return Invalid("reset names {}, which is not a key of a job", key);
  }
  const auto merge = [&] {
    ClearListsOf(amendment.set(), spec);
    spec.MergeFrom(amendment.set());
  };
  merge();
  for (const IdleKey& idle : FindIdleKeys(spec))
    ClearKey(fmt::format("{}.{}", idle.section, idle.key), spec);
  merge();  // An idle key that the amendment itself sets is refused, as in a file.
  return ResolveSpec(std::move(spec));
}

}  // namespace halfstep
