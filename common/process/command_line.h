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

// "0.1.0"
const char* Version();

// Flags that the programs share.
void AddLogFormat(CLI::App& app);
void AddGroupWritable(CLI::App& app);
void AddCredentials(CLI::App& app, Credentials& credentials);
// The defaults of those.
Credentials CredentialsFromEnvironment();

// Adds --version and parses. If the program should stop here, after --help or a wrong flag, returns
// its exit status.
std::optional<int> ParseCommandLine(CLI::App& app, int argc, char** argv);

// Prints an error, if there is one, and returns the exit status: 0 for none, 2 for a wrong command
// or job, and 1 otherwise.
int Conclude(std::string_view program, const Status& status);

}  // namespace halfstep
