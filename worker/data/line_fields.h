#pragma once

#include <nlohmann/json.hpp>

#include <set>
#include <string>
#include <vector>

#include "common/status.h"

namespace halfstep {

// Returns whether a field's `name` or the words of its `value` suggest that a model was meant to
// see the field.
bool LooksLikeContent(const std::string& name, const nlohmann::ordered_json& value);

// The fields of one line of JSON Lines, and which of them have been used. A name with a dot reaches
// into a nested object. Errors are worded to follow a subject such as "line 3".
class LineFields {
 public:
  using Json = nlohmann::ordered_json;

  // `object` must outlive the LineFields. `has_targets` says that the job's model learns one text
  // from another, if it is given two.
  LineFields(const Json& object, bool has_targets) : object_(object), has_targets_(has_targets) {}

  const Json& object() const { return object_; }
  // Returns whether the field `name` is there and is not null.
  bool Has(const std::string& name) const;
  // Returns the text of the field `name`. Names joined by a plus give those of the fields that have
  // text, each with a newline after it. `setting` is the job's key that an error suggests for
  // choosing another field.
  StatusOr<std::string> Text(const std::string& name, std::string_view setting);
  // Keeps the field `name` out of Unused().
  void MarkUsed(const std::string& name) { used_.insert(name.substr(0, name.find('.'))); }

  // Returns the fields that were not used, though they look like content or a label.
  std::vector<std::string> Unused() const;

 private:
  Status Missing(const std::string& name, std::string_view setting) const;
  std::string Advice(std::string_view setting) const;

  const Json& object_;
  const bool has_targets_;
  std::set<std::string> used_;
  std::vector<std::string_view> texts_;  // Those that were used.
};

}  // namespace halfstep
