#pragma once

#include <absl/synchronization/notification.h>
#include <absl/time/time.h>
#include <grpcpp/server_context.h>

#include <map>
#include <mutex>
#include <string>

#include "common/files.h"
#include "common/process/address.h"

namespace halfstep::coordinator {

// What a token allows its holder to do.
enum class Role : uint8_t { kViewer, kSubmitter, kWorker };

// Who may make which call, and how often. A submitter is a viewer too, and a worker is neither. Any
// thread may call.
class Authorizer {
 public:
  // Whom a coordinator without tokens serves. Those callers may do anything.
  enum class Audience : uint8_t { kOwnAccount, kOwnGroup, kAnyone };

  // `token_folder` has a file of tokens for each role; an empty path means no tokens.
  // `calls_per_second` limits each token, or else all callers together; 0 is no limit.
  Authorizer(Path token_folder, Audience audience, double calls_per_second)
      : folder_(std::move(token_folder)), audience_(audience), rate_(calls_per_second) {}

  // Records the `address` that the server listens on. CheckAccount waits for this call.
  void OnListening(const Address& address);

  // Reads the token files again. After an error the old tokens stay in force.
  Status Load();

  // Checks a new `call`'s account and its token for the role `needed`, and counts it towards the
  // rate limit.
  Status Admit(grpc::ServerContext& call, Role needed);
  // Refuses a `call` from an account outside the audience, if there are no tokens. The call does
  // not count towards the rate limit.
  Status CheckAccount(const grpc::ServerContext& call);
  // Checks only that the token of `call` has the role `needed`. Open streams repeat this check,
  // since a token may be withdrawn.
  Status Check(const grpc::ServerContext& call, Role needed);

 private:
  struct Caller {
    Role role = Role::kSubmitter;
    // When the caller will have its whole allowance again, which is two seconds' worth.
    absl::Time refill_time = absl::InfinitePast();
  };

  StatusOr<Caller*> Identify(const grpc::ServerContext& call, Role needed);

  const Path folder_;
  const Audience audience_;
  const double rate_;
  Address address_;
  absl::Notification listening_;
  std::mutex mutex_;
  // By the token's hash, so that the time of a search tells nothing of a token.
  std::map<std::string, Caller> callers_;
  Caller anyone_;
};

}  // namespace halfstep::coordinator
