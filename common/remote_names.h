#pragma once

#include <filesystem>
#include <string_view>

namespace halfstep {

// Returns whether `name` could be a model on the Hugging Face hub, as "gpt2" or "owner/model"
// could.
bool IsHubName(std::string_view name);
// Returns whether `source` is a URL, other than the hub's own hf://.
bool IsUrl(std::string_view source);
// Returns whether `source`, an entry of data.train, is a URL or a data set on the hub and not a
// path from `folder`. python/halfstep/stock/data/locations.py has the same rule.
bool NamesRemoteData(std::string_view source, const std::filesystem::path& folder);

}  // namespace halfstep
