#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "coordinator/access/authorizer.h"

struct MHD_Daemon;

namespace halfstep::coordinator {

// A request, without its body. No route takes one.
struct HttpRequest {
  std::string method;
  std::string path;
  std::map<std::string, std::string> query;
  std::map<std::string, std::string> headers;  // By their names in lower case.
  Endpoints endpoints;

  // Returns the header `name`, or nothing.
  std::string Header(const std::string& name) const {
    return headers.contains(name) ? headers.at(name) : "";
  }
};

struct HttpResponse {
  int code = 200;
  std::string body;
  std::map<std::string, std::string> headers;
};

// A certificate chain and its key, as PEM text. Both are empty for a server without TLS.
struct TlsIdentity {
  std::string certificate;
  std::string key;

  bool operator==(const TlsIdentity&) const = default;
};

// Serves HTTP with libmicrohttpd, on a thread of low priority for each connection. It takes up to
// 256 connections and 32 KiB of headers, and closes one that is idle for 20 seconds.
class HttpServer {
 public:
  using Handler = std::function<HttpResponse(const HttpRequest&)>;

  // Starts serving at `address`, where port 0 asks for a free one.
  static StatusOr<std::unique_ptr<HttpServer>> Start(Address address, TlsIdentity identity,
                                                     Handler handler);
  // Waits for the requests that are being answered.
  ~HttpServer();

  // Returns a URL that opens the server's root from this machine.
  std::string url() const;
  // Closes all connections and goes on with `identity`, if that is new. After an error it goes on
  // with the old one.
  Status UseIdentity(TlsIdentity identity);

 private:
  HttpServer(Address address, Handler handler)
      : address_(std::move(address)), handler_(std::move(handler)) {}
  Status Listen(TlsIdentity identity);

  Address address_;
  Handler handler_;
  TlsIdentity identity_;
  MHD_Daemon* daemon_ = nullptr;
};

// Has the calling thread give way to the others of the machine, such as those that train.
void LowerThreadPriority();

}  // namespace halfstep::coordinator
