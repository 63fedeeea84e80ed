// Routes what a job's workers send, and checks their replicas at the end of every task.
#pragma once

#include "coordinator/job/transaction.h"

namespace halfstep::coordinator {

// Takes a message from the member `from`. Returns whether it ended a task or the writing of a
// checkpoint. If not, the job's next action and its stored record are as they were.
bool OnMemberMessage(Transaction& tx, WorkerId from, worker::v1::ConnectRequest message);

}  // namespace halfstep::coordinator
