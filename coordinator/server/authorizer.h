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

enum class Role : uint8_t { kViewer, kSubmitter, kWorker };

// Who may make which call, and how often. A submitter is a viewer too, and a worker is neither. Any
// thread may call.
class Authorizer {
 public:
  // Whom a coordinator without tokens serves. They may do anything.
  enum class Audience : uint8_t { kOwnAccount, kOwnGroup, kAnyone };

  // The folder has a file of tokens for each role, or is empty. The rate is for each token, or else
  // for all callers together; 0 is no limit.
  Authorizer(Path token_folder, Audience audience, double calls_per_second)
      : folder_(std::move(token_folder)), audience_(audience), rate_(calls_per_second) {}

  // Tells it where the server listens. Calls that come sooner wait for this.
  void OnListening(const Address& address);

  // Reads the tokens anew. After an error the old ones hold.
  Status Load();

  // For a new call.
  Status Admit(grpc::ServerContext& call, Role needed);
  // For a new call, if it is not to count towards the rate.
  Status CheckAccount(const grpc::ServerContext& call);
  // For one that is open, whose token may have been withdrawn.
  Status Check(const grpc::ServerContext& call, Role needed);

 private:
  struct Caller {
    Role role = Role::kSubmitter;
    // When it will have its whole allowance again, which is two seconds' worth.
    absl::Time rested = absl::InfinitePast();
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
