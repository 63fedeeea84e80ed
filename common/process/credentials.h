#pragma once

#include <string>
#include <vector>

#include "common/files.h"

namespace halfstep {

// How a client or a worker proves itself, and knows its coordinator. Either may be empty.
struct Credentials {
  std::string token_file;
  std::string ca_file;
};

// One to a line. No error quotes the file.
StatusOr<std::vector<std::string>> ReadTokens(const Path& path);

}  // namespace halfstep
