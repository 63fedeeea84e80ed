#include "coordinator/server/authorizer.h"

#include <absl/time/clock.h>
#include <unistd.h>

#include <array>

#include "common/process/channel.h"
#include "common/sha256.h"
#include "common/text.h"
#include "coordinator/server/peer_account.h"

namespace halfstep::coordinator {
namespace {

constexpr std::array kRoleNames = {"viewer", "submitter", "worker"};
constexpr absl::Duration kBurst = absl::Seconds(2);

const char* NameOf(Role role) { return kRoleNames[static_cast<size_t>(role)]; }

std::string HashOf(std::string_view token) {
  Sha256 hash;
  hash.Add(token);
  return hash.Hex();
}

}  // namespace

Status Authorizer::Load() {
  if (folder_.empty()) return OkStatus();
  std::map<std::string, Caller> callers;
  int files = 0;
  for (const Role role : {Role::kViewer, Role::kSubmitter, Role::kWorker}) {
    const StatusOr<std::vector<std::string>> tokens = ReadTokens(folder_ / NameOf(role));
    if (absl::IsNotFound(tokens.status())) continue;
    if (!tokens.ok()) return Invalid("--token-dir: {}", Message(tokens.status()));
    ++files;
    for (const std::string& token : *tokens) {
      const Role first = callers.try_emplace(HashOf(token), Caller{role}).first->second.role;
      if (first != role)
        return Invalid("--token-dir: {} and {} share a token; give each its own", NameOf(first),
                       NameOf(role));
    }
  }
  if (files == 0)
    return Invalid("--token-dir: {} has none of the files viewer, submitter and worker",
                   folder_.string());
  const std::lock_guard lock(mutex_);
  for (auto& [hash, caller] : callers) {
    if (const auto old = callers_.find(hash); old != callers_.end())
      caller.refill_time = old->second.refill_time;
  }
  callers_ = std::move(callers);
  return OkStatus();
}

StatusOr<Authorizer::Caller*> Authorizer::Identify(const grpc::ServerContext& call, Role needed) {
  constexpr std::string_view kScheme = "bearer ";
  if (folder_.empty()) return &anyone_;
  const auto header = call.client_metadata().find("authorization");
  if (header == call.client_metadata().end())
    return absl::UnauthenticatedError("this coordinator needs a token");
  const std::string_view value(header->second.data(), header->second.size());
  const auto caller = Lowercase(value.substr(0, kScheme.size())) == kScheme
                          ? callers_.find(HashOf(value.substr(kScheme.size())))
                          : callers_.end();
  if (caller == callers_.end())
    return absl::UnauthenticatedError("the coordinator does not know this token");
  const Role role = caller->second.role;
  if (role == needed || (role == Role::kSubmitter && needed == Role::kViewer))
    return &caller->second;
  return Error(StatusCode::kPermissionDenied, "this takes a {}'s token, not a {}'s", NameOf(needed),
               NameOf(role));
}

Status Authorizer::Check(const grpc::ServerContext& call, Role needed) {
  const std::lock_guard lock(mutex_);
  return Identify(call, needed).status();
}

void Authorizer::OnListening(const Address& address) {
  address_ = address;
  listening_.Notify();
}

Status Authorizer::CheckAccount(const grpc::ServerContext& call) {
  if (!folder_.empty() || audience_ == Audience::kAnyone) return OkStatus();
  listening_.WaitForNotification();
  const Address peer = PeerAddress(call.peer()).value_or(Address());
  Address own = address_;
  if (Lowercase(own.host) == "localhost") own.host = peer.host == "::1" ? "::1" : "127.0.0.1";
  const std::optional<uid_t> account = OwnerOfConnection(peer, own);
  if (account == geteuid() ||
      (account && audience_ == Audience::kOwnGroup && IsInGroup(*account, getegid())))
    return OkStatus();
  return Error(StatusCode::kPermissionDenied,
               "this coordinator has no tokens, so it serves only the account that started it{}, "
               "and {}; to let others in, start it with {}--token-dir",
               audience_ == Audience::kOwnGroup ? " and its group" : "",
               account ? fmt::format("this call is from uid {}", *account)
                       : "the kernel does not say whose call this is",
               !account                           ? "--insecure or "
               : audience_ == Audience::kOwnGroup ? ""
                                                  : "--group-writable or ");
}

Status Authorizer::Admit(grpc::ServerContext& call, Role needed) {
  HS_RETURN_IF_ERROR(CheckAccount(call));
  const std::lock_guard lock(mutex_);
  HS_ASSIGN_OR_RETURN(Caller * caller, Identify(call, needed));
  if (rate_ == 0) return OkStatus();
  const absl::Time now = absl::Now();
  const absl::Duration debt = std::clamp(caller->refill_time - now, absl::ZeroDuration(),
                                         kBurst + absl::Seconds(1 / rate_));
  caller->refill_time =
      now + debt + (debt <= kBurst ? absl::Seconds(1 / rate_) : absl::ZeroDuration());
  if (debt <= kBurst) return OkStatus();
  call.AddTrailingMetadata(kRetryTrailer,
                           std::to_string(absl::ToInt64Milliseconds(debt - kBurst) + 1));
  return Error(StatusCode::kResourceExhausted, "too many calls; the limit is {} a second", rate_);
}

}  // namespace halfstep::coordinator
