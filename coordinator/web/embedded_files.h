#pragma once

#include <map>
#include <string_view>

namespace halfstep::coordinator {

// Returns the files of static/, and those of the distribution's dygraphs, by name. The build puts
// them in the program, so that a wheel or an image needs nothing beside it.
std::map<std::string_view, std::string_view> EmbeddedFiles();

}  // namespace halfstep::coordinator
