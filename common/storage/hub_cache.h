// The folder in which Hugging Face's libraries keep the models that they have downloaded.
#pragma once

#include <optional>
#include <string>

#include "common/files.h"

namespace halfstep {

// Returns the cache's folder, as huggingface_hub finds it.
Path HubCache();

// Returns the cached folder of the model `name` at `revision`, which is a branch, a tag or a
// commit, or empty for the main branch. The folder's name is the commit.
std::optional<Path> FindInHubCache(const std::string& name, const std::string& revision);

}  // namespace halfstep
