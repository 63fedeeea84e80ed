// Which account of this machine is at the other end of a loopback connection.

#pragma once

#include <sys/types.h>

#include <optional>

#include "common/process/address.h"

namespace halfstep::coordinator {

// The owner of the TCP socket at `peer` that is connected to `own`, as the kernel has it. Both are
// IP addresses. None unless a process still holds that socket open.
std::optional<uid_t> OwnerOfConnection(const Address& peer, const Address& own);

// Whether the group database puts the account in the group, or a process of that account has it.
// Containers and batch schedulers give processes groups that no database lists.
bool IsInGroup(uid_t account, gid_t group);

}  // namespace halfstep::coordinator
