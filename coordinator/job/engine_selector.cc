#include "coordinator/job/engine_selector.h"

namespace halfstep::coordinator {

EngineSelector::EngineSelector(const store::v1::JobRecord& record, const v1::JobSpec& spec)
    : choice_{record.job().engine(), record.job().engine_reason()} {
  if (!choice_.reason.empty() || spec.has_script()) return;
  if (record.job().progress().has_parameters()) {
    choice_ = {kNativeEngine, "the release that began the job had no other"};
  } else {
    Reopen(spec);
  }
}

void EngineSelector::WriteTo(store::v1::JobRecord& record) const {
  record.mutable_job()->set_engine(choice_.engine);
  record.mutable_job()->set_engine_reason(choice_.reason);
}

void EngineSelector::Reopen(const v1::JobSpec& spec) {
  choice_ = spec.has_script()
                ? EngineChoice()
                : EngineByKeys(spec).value_or(EngineChoice{"", "no worker has tried the job yet"});
}

}  // namespace halfstep::coordinator
