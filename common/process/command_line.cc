#include "common/process/command_line.h"

#include <CLI/CLI.hpp>
#include <absl/synchronization/mutex.h>
#include <fcntl.h>
#include <openssl/crypto.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>

#include "common/process/log.h"
#include "common/text.h"

namespace halfstep {

const char* Version() { return HALFSTEP_VERSION; }

void AddLogFormat(CLI::App& app) {
  app.add_option_function<std::string>(
         "--log-format",
         [](const std::string& format) {
           if (Lowercase(format) == "json") UseJsonLog();
         },
         "Default text")
      ->check(CLI::IsMember({"text", "json"}, CLI::ignore_case));
}

void AddGroupWritable(CLI::App& app) {
  app.add_flag_callback(
      "--group-writable", [] { umask(umask(0) & ~S_IRWXG); },
      "Let the group write what this makes, and use a coordinator that has no tokens");
}

void AddCredentials(CLI::App& app, Credentials& credentials) {
  app.add_option("--token-file", credentials.token_file,
                 "Its first line is the token; default $HALFSTEP_TOKEN_FILE")
      ->type_name("FILE");
  app.add_option("--ca-file", credentials.ca_file,
                 "Use TLS, and trust this CA; default $HALFSTEP_CA_FILE")
      ->type_name("FILE");
}

Credentials CredentialsFromEnvironment() {
  const auto read = [](const char* name) {
    return std::getenv(name) == nullptr ? "" : std::getenv(name);
  };
  return {read("HALFSTEP_TOKEN_FILE"), read("HALFSTEP_CA_FILE")};
}

std::optional<int> ParseCommandLine(CLI::App& app, int argc, char** argv) {
  // gRPC's threads may still be in a handshake when main returns.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  // Debian builds Abseil with this check on, and each of gRPC's locks would pay for it.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  // If a standard stream were closed, the next file to be opened would get what is printed.
  int descriptor = 0;
  while (descriptor >= 0 && descriptor <= STDERR_FILENO) descriptor = open("/dev/null", O_RDWR);
  close(descriptor);
  for (const char* word : std::span(argv, argc).subspan(1)) {
    if (!IsUtf8(word))
      return Conclude(app.get_name(), Invalid("the argument {} is not UTF-8", word));
  }
  app.set_version_flag("--version", fmt::format("{} {}", app.get_name(), Version()));
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    return Conclude(app.get_name(), Invalid("{}; see --help", error.what()));
  }
  return std::nullopt;
}

int Conclude(std::string_view program, const Status& status) {
  if (status.ok()) return 0;
  std::fflush(stdout);
  const std::string line =
      fmt::format("{}: {}\n", program, Abridge(Printable(Message(status)), 4000));
  if (LogsJson()) {
    LogLine(Severity::kError, Abridge(Message(status), 4000));
  } else {
    std::fputs(line.c_str(), stderr);
  }
  return absl::IsInvalidArgument(status) ? 2 : 1;
}

}  // namespace halfstep
