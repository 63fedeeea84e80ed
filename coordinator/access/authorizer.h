#pragma once

#include <absl/time/time.h>

#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "common/files.h"
#include "common/process/address.h"
#include "coordinator/caller.h"

namespace halfstep::coordinator {

// The two ends of a TCP connection, as IP addresses.
struct Endpoints {
  Address peer;
  Address own;
};

// Who may make which call, and how often, through the API and the page alike. A submitter is a
// viewer too, and a worker is neither. Any thread may call.
class Authorizer {
 public:
  // Whom a coordinator without tokens serves. Those callers may do anything.
  enum class Audience : uint8_t { kOwnAccount, kOwnGroup, kAnyone };

  // `token_folder` has a file of tokens for each role and each named submitter; an empty path means
  // no tokens. `calls_per_second` limits each token, or else all callers together; 0 is no limit.
  Authorizer(Path token_folder, Audience audience, double calls_per_second)
      : folder_(std::move(token_folder)), audience_(audience), rate_(calls_per_second) {}

  bool has_tokens() const { return !folder_.empty(); }

  // Reads the token files again. After an error the old tokens stay in force.
  Status Load();

  // Checks a new call's account, and the token in its `authorization` header for the role `needed`.
  // Counts the call towards the rate limit, and sets `retry_after` if it is over that.
  StatusOr<Caller> Admit(const Endpoints& endpoints, std::string_view authorization, Role needed,
                         absl::Duration& retry_after);
  // If there are no tokens, refuses an account outside the audience, and returns the name of one
  // inside it. The call does not count towards the rate limit.
  StatusOr<std::string> CheckAccount(const Endpoints& endpoints) const;
  // Checks only the token. Open streams repeat this check, since a token may be withdrawn.
  StatusOr<Caller> Check(std::string_view authorization, Role needed);

 private:
  struct Holder {
    Caller caller;
    // When the holder will have its whole allowance again, which is two seconds' worth.
    absl::Time refill_time = absl::InfinitePast();
  };

  StatusOr<Holder*> Identify(std::string_view authorization, Role needed);

  const Path folder_;
  const Audience audience_;
  const double rate_;
  std::mutex mutex_;
  // By the token's hash, so that the time of a search tells nothing of a token.
  std::map<std::string, Holder> holders_;
  Holder anyone_;
};

}  // namespace halfstep::coordinator
