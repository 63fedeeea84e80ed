// How the three programs start and end.
#pragma once

#include <optional>
#include <string_view>

#include "common/process/credentials.h"
#include "common/status.h"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace halfstep {

// Returns the release's number, as in "0.1.0".
const char* Version();

// Adds --log-format to `app`. The flag takes effect as it is parsed.
void AddLogFormat(CLI::App& app);
// Adds --group-writable to `app`. The flag changes the umask as it is parsed.
void AddGroupWritable(CLI::App& app);
// Adds --token-file and --ca-file to `app`. Parsing writes their values to `credentials`.
void AddCredentials(CLI::App& app, Credentials& credentials);
// Returns the files that $HALFSTEP_TOKEN_FILE and $HALFSTEP_CA_FILE name.
Credentials CredentialsFromEnvironment();

// Adds --version to `app` and parses `argv`. Returns an exit status if the program should stop
// here, after --help or a wrong flag.
std::optional<int> ParseCommandLine(CLI::App& app, int argc, char** argv);

// Prints `status` under the name `program` if it is an error, and returns the exit status: 0 for
// OK, 2 for a wrong command or job, and 1 otherwise.
int Conclude(std::string_view program, const Status& status);

}  // namespace halfstep
