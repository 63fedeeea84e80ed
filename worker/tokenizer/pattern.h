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
  // Receives one `run` of the text, and whether the run `matches` the pattern.
  using Visitor = absl::FunctionRef<Status(std::string_view run, bool matches)>;

  // Compiles the regular expression `expression`.
  static StatusOr<Pattern> Compile(std::string_view expression);
  // Returns a pattern that matches exactly `text`.
  static StatusOr<Pattern> Literal(std::string_view text);
  // Reads `pattern`, which is {"String": ...} or {"Regex": ...}.
  static StatusOr<Pattern> Read(const nlohmann::json& pattern);

  // Cuts `text`, which is valid UTF-8, into the matches and the runs between them, and calls
  // `visit` with each that is not empty.
  Status Cut(std::string_view text, Visitor visit) const;

 private:
  static StatusOr<Pattern> Make(std::string_view source, uint32_t options);

  std::shared_ptr<void> code_;
};

}  // namespace halfstep::text
