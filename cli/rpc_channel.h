#pragma once

#include <absl/functional/function_ref.h>
#include <absl/strings/numbers.h>
#include <absl/time/clock.h>

#include <optional>

#include "common/process/channel.h"

namespace halfstep::cli {

// What all calls to one coordinator share: the token, the wait for a rate limit, and the words for
// what went wrong.
class RpcChannel {
 public:
  using Patience = std::optional<std::chrono::seconds>;
  static constexpr std::chrono::seconds kAnswerTimeout{5};

  explicit RpcChannel(Channel channel) : channel_(std::move(channel)) {}

  const std::shared_ptr<grpc::Channel>& grpc() const { return channel_.grpc(); }

  // Runs a call, and again for as long as the coordinator asks for that.
  Status Try(Patience patience, absl::FunctionRef<grpc::Status(grpc::ClientContext&)> call) {
    while (true) {
      grpc::ClientContext context;
      channel_.Sign(context);
      if (patience) context.set_deadline(std::chrono::system_clock::now() + *patience);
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

  template <typename Stub, typename Request, typename Response>
  StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                       Response*),
                          const Request& request, Patience patience = kAnswerTimeout) {
    Response response;
    Stub stub(grpc());
    HS_RETURN_IF_ERROR(Try(patience, [&](grpc::ClientContext& context) {
      return (stub.*method)(&context, request, &response);
    }));
    return response;
  }

 private:
  Status Explain(const grpc::Status& status) const {
    switch (status.error_code()) {
      case grpc::StatusCode::NOT_FOUND:
      case grpc::StatusCode::ALREADY_EXISTS:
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
