#include "coordinator/access/authorizer.h"

#include <absl/time/clock.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <ranges>

#include "common/process/credentials.h"
#include "common/process/log.h"
#include "common/sandbox.h"
#include "common/sha256.h"
#include "common/text.h"
#include "coordinator/access/peer_account.h"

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

// What people and editors call a spare copy of the file `submitter`. Its tokens may be withdrawn.
bool IsBackupName(const std::string& name) {
  constexpr std::array kEndings = {"backup", "bak", "new", "old", "orig", "save", "swp", "tmp"};
  return name.ends_with('~') ||
         std::ranges::count(kEndings, Lowercase(name.substr(name.rfind('.') + 1))) > 0;
}

// The holders of the tokens in each file of `folder`, by the file's name.
StatusOr<std::map<std::string, Caller>> ListHolders(const Path& folder) {
  constexpr std::string_view kNamed = "submitter.";
  std::map<std::string, Caller> holders;
  for (const Role role : {Role::kViewer, Role::kSubmitter, Role::kWorker})
    holders[NameOf(role)] = {role, NameOf(role)};
  HS_ASSIGN_OR_RETURN(const std::vector<std::string> files, ListFolder(folder));
  for (const std::string& file : files) {
    if (!file.starts_with(kNamed)) continue;
    const std::string name = file.substr(kNamed.size());
    if (IsBackupName(name)) continue;
    HS_RETURN_IF_ERROR(Annotate(CheckOwnerName(name), file));
    holders[file] = {Role::kSubmitter, name, name};
  }
  return holders;
}

}  // namespace

Status Authorizer::Load() {
  if (!has_tokens()) return OkStatus();
  const StatusOr<std::map<std::string, Caller>> files = ListHolders(folder_);
  if (!files.ok()) return Invalid("--token-dir: {}", Message(files.status()));
  std::map<std::string, Holder> holders;
  std::map<std::string, std::string> sources;  // The file of each hash.
  bool has_file = false;
  for (const auto& [file, caller] : *files) {
    const StatusOr<std::vector<std::string>> tokens = ReadTokens(folder_ / file);
    if (absl::IsNotFound(tokens.status())) continue;
    if (!tokens.ok()) return Invalid("--token-dir: {}", Message(tokens.status()));
    has_file = true;
    for (const std::string& token : *tokens) {
      const auto& [hash, first] = *sources.try_emplace(HashOf(token), file).first;
      if (first != file)
        return Invalid("--token-dir: {} and {} share a token; give each its own", first, file);
      holders[hash].caller = caller;
    }
  }
  if (!has_file)
    return Invalid(
        "--token-dir: {} has none of the files viewer, submitter and worker; write a token to one, "
        "as with `openssl rand -hex 32`",
        folder_.string());
  const std::lock_guard lock(mutex_);
  for (auto& [hash, holder] : holders) {
    if (const auto old = holders_.find(hash); old != holders_.end())
      holder.refill_time = old->second.refill_time;
  }
  if (!holders_.empty() &&
      !std::ranges::equal(std::views::keys(holders), std::views::keys(holders_)))
    Log(Severity::kInfo, "the token files have changed, and now hold {}",
        Count(std::ssize(holders), "token"));
  holders_ = std::move(holders);
  return OkStatus();
}

StatusOr<Authorizer::Holder*> Authorizer::Identify(std::string_view authorization, Role needed) {
  constexpr std::string_view kScheme = "bearer ";
  if (!has_tokens()) return &anyone_;
  if (authorization.empty()) return absl::UnauthenticatedError("this coordinator needs a token");
  const auto holder = Lowercase(authorization.substr(0, kScheme.size())) == kScheme
                          ? holders_.find(HashOf(authorization.substr(kScheme.size())))
                          : holders_.end();
  if (holder == holders_.end())
    return absl::UnauthenticatedError("the coordinator does not know this token");
  const Role role = holder->second.caller.role;
  if (role == needed || (role == Role::kSubmitter && needed == Role::kViewer))
    return &holder->second;
  return Error(StatusCode::kPermissionDenied,
               "this takes a {}'s token, not a {}'s; use that token instead", NameOf(needed),
               NameOf(role));
}

StatusOr<Caller> Authorizer::Check(std::string_view authorization, Role needed) {
  const std::lock_guard lock(mutex_);
  HS_ASSIGN_OR_RETURN(const Holder* holder, Identify(authorization, needed));
  return holder->caller;
}

StatusOr<std::string> Authorizer::CheckAccount(const Endpoints& endpoints) const {
  if (has_tokens() || audience_ == Audience::kAnyone) return "anyone";
  const std::optional<uid_t> account = OwnerOfConnection(endpoints.peer, endpoints.own);
  if (account && (*account == geteuid() ||
                  (audience_ == Audience::kOwnGroup && IsInGroup(*account, getegid()))))
    return NameOfAccount(*account);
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

StatusOr<Caller> Authorizer::Admit(const Endpoints& endpoints, std::string_view authorization,
                                   Role needed, absl::Duration& retry_after) {
  HS_ASSIGN_OR_RETURN(const std::string account, CheckAccount(endpoints));
  const std::lock_guard lock(mutex_);
  HS_ASSIGN_OR_RETURN(Holder * holder, Identify(authorization, needed));
  Caller caller = holder->caller;
  if (!has_tokens()) caller.name = account;
  if (rate_ == 0) return caller;
  const absl::Time now = absl::Now();
  const absl::Duration debt = std::clamp(holder->refill_time - now, absl::ZeroDuration(),
                                         kBurst + absl::Seconds(1 / rate_));
  holder->refill_time =
      now + debt + (debt <= kBurst ? absl::Seconds(1 / rate_) : absl::ZeroDuration());
  if (debt <= kBurst) return caller;
  retry_after = debt - kBurst + absl::Milliseconds(1);
  return Error(StatusCode::kResourceExhausted, "too many calls; the limit is {} a second", rate_);
}

}  // namespace halfstep::coordinator
