// What a job does when an audit finds that the same work gave different results.
#pragma once

#include <optional>

#include "coordinator/job/transaction.h"

namespace halfstep::coordinator {

// Keeps out any worker that `finding` shows to be at fault, and changes `judgement` if its gradient
// is not to be applied. Returns the line for the history, if there is anything to tell.
std::optional<v1::MiscalculationEvent> SettleAudit(Transaction& tx, const AuditFinding& finding,
                                                   const worker::v1::TrainTask& task,
                                                   Judgement& judgement);

// Chooses the checkpoint to go back to, for a job whose state has a `last_sound_step`.
v1::RollbackEvent PlanAuditRollback(const JobParts& job);

}  // namespace halfstep::coordinator
