#include "coordinator/web/http_server.h"

#include <microhttpd.h>
#include <netdb.h>
#include <sys/resource.h>
#include <unistd.h>

#include <array>

#include "common/text.h"

namespace halfstep::coordinator {
namespace {

constexpr unsigned kMaxConnections = 256;
constexpr unsigned kIdleSeconds = 20;
constexpr size_t kConnectionBytes = 32 << 10;

// One end of `socket`, as `getter` gives it.
Address EndOf(int socket, int (*getter)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (getter(socket, address, &size) != 0 ||
      getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
                  NI_NUMERICHOST | NI_NUMERICSERV) != 0)
    return {};
  return {host.data(), std::stoi(port.data())};
}

std::map<std::string, std::string> ValuesOf(MHD_Connection* connection, MHD_ValueKind kind) {
  std::map<std::string, std::string> values;
  const auto add = [](void* into, MHD_ValueKind /*kind*/, const char* key, const char* value) {
    (*static_cast<decltype(values)*>(into))[Lowercase(key)] = value == nullptr ? "" : value;
    return MHD_YES;
  };
  MHD_get_connection_values(connection, kind, add, &values);
  return values;
}

// libmicrohttpd calls this with the headers, then with each piece of the body, and once more.
MHD_Result Respond(void* handler, MHD_Connection* connection, const char* path, const char* method,
                   const char* /*version*/, const char* /*body*/, size_t* body_bytes,
                   void** begun) {
  if (std::exchange(*begun, connection) == nullptr) return MHD_YES;
  if (*body_bytes > 0) return MHD_NO;
  LowerThreadPriority();
  const int socket =
      MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
  HttpResponse answer = (*static_cast<HttpServer::Handler*>(handler))(
      {method,
       path,
       ValuesOf(connection, MHD_GET_ARGUMENT_KIND),
       ValuesOf(connection, MHD_HEADER_KIND),
       {EndOf(socket, getpeername), EndOf(socket, getsockname)}});
  MHD_Response* response = MHD_create_response_from_buffer(answer.body.size(), answer.body.data(),
                                                           MHD_RESPMEM_MUST_COPY);
  for (const auto& [name, value] : answer.headers)
    MHD_add_response_header(response, name.c_str(), value.c_str());
  const MHD_Result queued = MHD_queue_response(connection, answer.code, response);
  MHD_destroy_response(response);
  return queued;
}

}  // namespace

void LowerThreadPriority() { setpriority(PRIO_PROCESS, gettid(), 10); }

StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(Address address, TlsIdentity identity,
                                                        Handler handler) {
  std::unique_ptr<HttpServer> server(new HttpServer(std::move(address), std::move(handler)));
  HS_RETURN_IF_ERROR(server->Listen(std::move(identity)));
  return server;
}

HttpServer::~HttpServer() {
  if (daemon_ != nullptr) MHD_stop_daemon(daemon_);
}

Status HttpServer::Listen(TlsIdentity identity) {
  if (daemon_ != nullptr) MHD_stop_daemon(std::exchange(daemon_, nullptr));
  identity_ = std::move(identity);
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const std::string host = Lowercase(address_.host) == "localhost" ? "127.0.0.1" : address_.host;
  if (getaddrinfo(host.c_str(), std::to_string(address_.port).c_str(), &hints, &found) == 0) {
    const bool has_tls = !identity_.key.empty();
    daemon_ = MHD_start_daemon(
        MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC |
            (found->ai_family == AF_INET6 ? MHD_USE_DUAL_STACK : 0) | (has_tls ? MHD_USE_TLS : 0),
        address_.port, nullptr, nullptr, Respond, &handler_, MHD_OPTION_SOCK_ADDR, found->ai_addr,
        MHD_OPTION_CONNECTION_LIMIT, kMaxConnections, MHD_OPTION_CONNECTION_TIMEOUT, kIdleSeconds,
        MHD_OPTION_CONNECTION_MEMORY_LIMIT, kConnectionBytes,
        has_tls ? MHD_OPTION_HTTPS_MEM_CERT : MHD_OPTION_END, identity_.certificate.c_str(),
        MHD_OPTION_HTTPS_MEM_KEY, identity_.key.c_str(), MHD_OPTION_HTTPS_PRIORITIES,
        "NORMAL:-VERS-TLS1.0:-VERS-TLS1.1", MHD_OPTION_END);
    freeaddrinfo(found);
  }
  if (daemon_ == nullptr)
    return Error(
        StatusCode::kUnavailable,
        "cannot serve the page on {}; the port may be in use, so choose another with --web",
        address_.ToString());
  address_.port = MHD_get_daemon_info(daemon_, MHD_DAEMON_INFO_BIND_PORT)->port;
  return OkStatus();
}

Status HttpServer::UseIdentity(TlsIdentity identity) {
  if (identity == identity_ && daemon_ != nullptr) return OkStatus();
  TlsIdentity old = identity_;
  Status status = Listen(std::move(identity));
  if (!status.ok()) Listen(std::move(old)).IgnoreError();
  return status;
}

std::string HttpServer::url() const {
  Address reachable = address_;
  if (reachable.host == "0.0.0.0" || reachable.host == "::") reachable.host = "localhost";
  return fmt::format("{}://{}/", identity_.key.empty() ? "http" : "https", reachable.ToString());
}

}  // namespace halfstep::coordinator
