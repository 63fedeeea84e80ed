#pragma once

#include <string>
#include <vector>

#include "common/files.h"

namespace halfstep {

// The files with which a client or a worker proves itself, and verifies its coordinator. Either
// name may be empty.
struct Credentials {
  std::string token_file;
  std::string ca_file;
};

// Returns the tokens in the file `path`, one to a line, without blank lines and # comments. No
// error quotes the file's content.
StatusOr<std::vector<std::string>> ReadTokens(const Path& path);

}  // namespace halfstep
