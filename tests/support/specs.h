#pragma once

#include <string>

#include "halfstep/v1/job_spec.pb.h"

namespace halfstep::testing {

// From protobuf's text form.
void MergeText(const std::string& text, google::protobuf::Message& message);

// A valid job of ten steps, with `changes` merged in. They are in protobuf's text format.
v1::JobSpec SpecWith(const std::string& changes = "");
v1::JobSpec ResolvedSpecWith(const std::string& changes = "");

}  // namespace halfstep::testing
