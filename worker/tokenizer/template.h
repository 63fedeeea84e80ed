#pragma once

#include <nlohmann/json_fwd.hpp>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/arithmetic.h"
#include "common/status.h"

namespace halfstep::text {

// The part of Jinja that chat templates use, with the settings of `transformers`: if, for and set,
// and expressions over JSON values. There is no clock, so a template that would print today's date
// takes its own default. Any thread may use it.
class Template {
 public:
  // Parses the template `source`.
  static StatusOr<Template> Parse(std::string_view source);

  // What a template wrote.
  struct Output {
    std::string text;
    std::vector<Range> generated;  // The bytes of each {% generation %} block, in order.
  };
  // Runs the template on `variables`. A filter or a method that is not supported is an error only
  // if it is reached.
  StatusOr<Output> Render(nlohmann::ordered_json variables) const;
  // Returns whether the template has {% generation %} blocks.
  bool marks_generation() const;

 private:
  struct Program;
  std::shared_ptr<const Program> program_;
};

}  // namespace halfstep::text
