// How Python is started, for a user's script or for the transformers engine.
#pragma once

#include <string>
#include <vector>

#include "common/files.h"

namespace halfstep {

// Returns the interpreter that $HALFSTEP_PYTHON names, or else python3 from $PATH.
StatusOr<Path> FindPython();

// Returns the variables, each as NAME=VALUE, that give worker number `local_rank` its `device` and
// its `threads`, as the flags of those names have them. The process sees one GPU at most, so that
// whatever it calls "cuda" is its own.
StatusOr<std::vector<std::string>> PythonEnvironment(const std::string& device, int threads,
                                                     int local_rank);

// A program with its arguments.
struct Command {
  Path program;
  std::vector<std::string> arguments;
};

// Returns the command that calls `main()` in `module`, such as "halfstep.stock.worker". If the
// libraries of the transformers engine are missing, the error has the line that installs them.
StatusOr<Command> EngineCommand(const std::string& module);

}  // namespace halfstep
