// Which account of this machine is at the other end of a loopback connection.

#pragma once

#include <sys/types.h>

#include <optional>

#include "common/process/address.h"

namespace halfstep::coordinator {

// Returns the owner of the TCP socket at `peer` that is connected to `own`, as the kernel has it.
// Both are IP addresses. The result is empty unless a process still holds that socket open.
std::optional<uid_t> OwnerOfConnection(const Address& peer, const Address& own);

// Returns the name that the user database has for `account`, or else "uid" and its number.
std::string NameOfAccount(uid_t account);

// Returns whether the group database puts `account` in `group`, or a process of that account has
// the group. Containers and batch schedulers give processes groups that no database lists.
bool IsInGroup(uid_t account, gid_t group);

}  // namespace halfstep::coordinator
