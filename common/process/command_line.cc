#include "common/process/command_line.h"

#include <CLI/CLI.hpp>
#include <absl/synchronization/mutex.h>
#include <fcntl.h>
#include <openssl/crypto.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "common/process/log.h"
#include "common/text.h"

namespace halfstep {

namespace {

// Writes "--workers N", with the default after the description, where CLI11 would write "--workers
// INT:INT in [1 - 256]=1". A value that is out of range is refused with the range.
class HelpFormatter final : public CLI::Formatter {
 public:
  std::string make_option_opts(const CLI::Option* option) const override {
    if (option->get_type_size() == 0) return "";
    const std::string type = option->get_type_name();
    std::string name = type.substr(
        0, std::min(type.find(":INT"), std::min(type.find(":FLOAT"),
                                                std::min(type.find(":{"), type.find(":NONNEG")))));
    if (name == "INT" || name == "FLOAT") name = "N";
    if (const size_t choices = type.find('{'); choices != std::string::npos)
      name = type.substr(choices);
    return option->get_positional() && !option->nonpositional() ? "" : " " + name;
  }

  std::string make_option_desc(const CLI::Option* option) const override {
    std::string text = option->get_description();
    if (!option->get_default_str().empty()) text += "; default " + option->get_default_str();
    if (!option->get_envname().empty()) text += "; or set $" + option->get_envname();
    for (const CLI::Option* needed : option->get_needs()) text += "; needs " + needed->get_name();
    return option->get_required() && option->nonpositional() ? text + "; required" : text;
  }
};

}  // namespace

const char* Version() { return HALFSTEP_VERSION; }

void AddLogFormat(CLI::App& app) {
  app.add_option_function<std::string>(
         "--log-format",
         [](const std::string& format) {
           if (Lowercase(format) == "json") UseJsonLog();
         },
         "How to write log lines; default text")
      ->check(CLI::IsMember({"text", "json"}, CLI::ignore_case));
}

void AddGroupWritable(CLI::App& app) {
  app.add_flag_callback(
      "--group-writable", [] { umask(umask(0) & ~S_IRWXG); },
      "Make new files writable by the Unix group, and admit that group where there are no tokens");
}

void AddCredentials(CLI::App& app, Credentials& credentials) {
  app.add_option("--token-file", credentials.token_file,
                 "A file whose first line is your access token; default $HALFSTEP_TOKEN_FILE")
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
  app.formatter(std::make_shared<HelpFormatter>());
  for (CLI::App* command : app.get_subcommands({})) command->formatter(app.get_formatter());
  app.set_version_flag("--version", fmt::format("{} {}", app.get_name(), Version()));
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ExtrasError& error) {
    const bool runs_scripts = std::ranges::any_of(app.get_subcommands(), [](CLI::App* command) {
      return command->get_option_no_throw("ARGS") != nullptr;
    });
    return Conclude(app.get_name(),
                    Invalid("{}; {}see --help", error.what(),
                            runs_scripts ? "a script's own arguments go after `--`; " : ""));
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
  return absl::IsInvalidArgument(status) || absl::IsAlreadyExists(status) ? 2 : 1;
}

}  // namespace halfstep
