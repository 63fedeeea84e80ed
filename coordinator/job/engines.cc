#include "coordinator/job/engines.h"

#include "coordinator/job/ending.h"

namespace halfstep::coordinator {
namespace {

void SwitchEngine(Transaction& tx, EngineChoice choice) {
  tx.job.engine.Settle(std::move(choice));
  tx.ForgetReplicas();
  tx.ReleaseAll();
  tx.job.watchdog.ForgiveGenerations();
}

}  // namespace

void ConfirmEngine(Transaction& tx) {
  if (!tx.job.engine.is_open()) return;
  const std::string& engine = tx.job.members().front().engine;
  tx.job.engine.Settle({engine, engine == kNativeEngine ? "it can do the whole job"
                                                        : "no native worker was connected"});
}

void OnNativeEngineDeclined(Transaction& tx, const Status& why) {
  SwitchEngine(tx, AfterRefusal(ReasonText(Message(why))));
}

bool HasEngineFor(Transaction& tx, const store::v1::Manifest& checkpoint) {
  JobParts& job = tx.job;
  if (job.spec().has_script()) return true;
  const std::string engine = checkpoint.has_engine() ? checkpoint.engine() : kNativeEngine;
  if (const Status kept = CheckKeepsEngine(job.spec(), engine); !kept.ok()) {
    FailJob(tx, kept);
    return false;
  }
  const EngineChoice choice{engine, "that engine wrote the job's checkpoints"};
  if (job.members().front().engine != engine) {
    SwitchEngine(tx, choice);
    return false;
  }
  if (job.engine.is_open()) job.engine.Settle(choice);
  return true;
}

Status CheckKeepsEngine(const v1::JobSpec& spec, const std::string& engine) {
  const std::optional<EngineChoice> wanted = EngineByKeys(spec);
  if (!wanted || wanted->engine == engine) return OkStatus();
  return Invalid(
      "the job now needs the {} engine, since {}, but only the {} engine can load its checkpoints; "
      "undo that, or start a new job from the model that this one exports",
      wanted->engine, wanted->reason, engine);
}

}  // namespace halfstep::coordinator
