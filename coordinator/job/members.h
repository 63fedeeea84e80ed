// How workers come to a job, come back to it, fall silent and go.
#pragma once

#include <absl/functional/function_ref.h>

#include <vector>

#include "coordinator/job/transaction.h"

namespace halfstep::coordinator {

// Takes in workers that the scheduler has given the job.
void AddMembers(Transaction& tx, std::vector<Member> workers);
// Takes back a worker that has reconnected, if what it has kept is of use or may yet be. Returns
// whether it did.
bool Readmit(Transaction& tx, Member member, const worker::v1::RejoinInfo& kept);
// Has members leave at the first barrier at which that loses nothing.
void LetGo(Transaction& tx, const std::vector<WorkerId>& workers);
// Releases the member of `rank`, which cannot load the job, and keeps it from being offered again.
void TurnAway(Transaction& tx, int rank, const Status& why);
// Releases the members that are leaving and whose going loses nothing.
void ReleaseLeavers(Transaction& tx, const JobFacts& facts);
// A member's stream has ended. `why` is OK if the worker closed it.
void OnMemberLost(Transaction& tx, WorkerId worker, const std::string& name, const Status& why);
// Notes that a member is about to be dropped for its `silence`.
void OnMemberFrozen(Transaction& tx, const std::string& name, absl::Duration silence);

// Lets time pass. Returns the members that have held up the others, for the caller to dismiss.
std::vector<WorkerId> PassTime(Transaction& tx, absl::Duration elapsed);

// Lets go of up to as many stragglers as the job has just gained `newcomers`.
void ReplaceStragglers(Transaction& tx, int64_t newcomers);
// Of the ranks that hold up an attempt or a validation by being silent, those whose part of the
// state is also with one that is heard from. To drop such a rank in error would cost the job only a
// new generation. It returns none while some rank is neither heard from nor yet silent.
std::vector<WorkerId> FindDispensable(const JobParts& job,
                                      absl::FunctionRef<bool(WorkerId)> is_silent,
                                      absl::FunctionRef<bool(WorkerId)> is_heard);

}  // namespace halfstep::coordinator
