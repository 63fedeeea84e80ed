#pragma once

#include <absl/functional/function_ref.h>
#include <absl/strings/numbers.h>
#include <absl/time/clock.h>

#include <optional>

#include "common/process/channel.h"

namespace halfstep::cli {

// Does what all calls to one coordinator share: adds the token, waits out rate limits, and explains
// errors.
class RpcChannel {
 public:
  // How long a call may take; nullopt for no limit.
  using Timeout = std::optional<std::chrono::seconds>;
  static constexpr std::chrono::seconds kAnswerTimeout{5};

  explicit RpcChannel(Channel channel) : channel_(std::move(channel)) {}

  const std::shared_ptr<grpc::Channel>& grpc() const { return channel_.grpc(); }

  // Runs `call` with a signed context that expires after `timeout`, and again for as long as the
  // coordinator's rate limit asks for that.
  Status Try(Timeout timeout, absl::FunctionRef<grpc::Status(grpc::ClientContext&)> call) {
    while (true) {
      grpc::ClientContext context;
      channel_.Sign(context);
      if (timeout) context.set_deadline(std::chrono::system_clock::now() + *timeout);
      const grpc::Status status = call(context);
      if (status.error_code() != grpc::StatusCode::RESOURCE_EXHAUSTED) return Explain(status);
      const auto wait = context.GetServerTrailingMetadata().find(kRetryTrailer);
      int milliseconds = 0;
      if (wait == context.GetServerTrailingMetadata().end() ||
          !absl::SimpleAtoi({wait->second.data(), wait->second.size()}, &milliseconds))
        return Explain(status);
      absl::SleepFor(absl::Milliseconds(milliseconds));
    }
  }

  // Sends `request` to the unary `method` through Try, and returns the response.
  template <typename Stub, typename Request, typename Response>
  StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                       Response*),
                          const Request& request, Timeout timeout = kAnswerTimeout) {
    Response response;
    Stub stub(grpc());
    HS_RETURN_IF_ERROR(Try(timeout, [&](grpc::ClientContext& context) {
      return (stub.*method)(&context, request, &response);
    }));
    return response;
  }

 private:
  Status Explain(const grpc::Status& status) const {
    switch (status.error_code()) {
      case grpc::StatusCode::NOT_FOUND:
        return Invalid("{}", status.error_message());
      case grpc::StatusCode::UNIMPLEMENTED:
        return absl::UnimplementedError(
            "the coordinator is from a release without this command; upgrade it");
      case grpc::StatusCode::DEADLINE_EXCEEDED:
        return channel_.Explain({grpc::StatusCode::UNAVAILABLE,
                                 fmt::format("no answer in {} seconds", kAnswerTimeout.count())});
      default:
        return channel_.Explain(status);
    }
  }

  Channel channel_;
};

}  // namespace halfstep::cli
