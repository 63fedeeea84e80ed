#include "tests/support/specs.h"

#include <google/protobuf/text_format.h>

#include "common/spec/spec.h"
#include "tests/support/status.h"

namespace halfstep::testing {

void MergeText(const std::string& text, google::protobuf::Message& message) {
  HS_CHECK(google::protobuf::TextFormat::MergeFromString(text, &message));
}

v1::JobSpec SpecWith(const std::string& changes) {
  v1::JobSpec spec;
  (*spec.mutable_model()->mutable_config()->mutable_fields())["model_type"].set_string_value(
      "gpt2");
  spec.mutable_data()->add_train("train.txt");
  spec.set_steps(10);
  MergeText(changes, spec);
  return spec;
}

v1::JobSpec ResolvedSpecWith(const std::string& changes) {
  return Must(ResolveSpec(SpecWith(changes)));
}

}  // namespace halfstep::testing
