#pragma once

#include <absl/functional/function_ref.h>
#include <nlohmann/json_fwd.hpp>

#include <memory>
#include <string_view>

#include "common/status.h"

namespace halfstep::text {

// A regular expression over UTF-8, as a tokenizer.json writes it. Any thread may use it.
class Pattern {
 public:
  using Visitor = absl::FunctionRef<Status(std::string_view run, bool matches)>;

  static StatusOr<Pattern> Compile(std::string_view expression);
  static StatusOr<Pattern> Literal(std::string_view text);
  // From {"String": ...} or {"Regex": ...}.
  static StatusOr<Pattern> Read(const nlohmann::json& pattern);

  // Cuts valid UTF-8 into the matches and the runs between them, none of them empty.
  Status Cut(std::string_view text, Visitor visit) const;

 private:
  static StatusOr<Pattern> Make(std::string_view source, uint32_t options);

  std::shared_ptr<void> code_;
};

}  // namespace halfstep::text
