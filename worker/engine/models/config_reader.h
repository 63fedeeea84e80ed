#pragma once

#include <nlohmann/json.hpp>

#include <initializer_list>
#include <string>
#include <vector>

#include "common/checksum.h"
#include "common/status.h"
#include "kernels/kernels.h"

namespace halfstep {

// Reads a Hugging Face config into typed values. A getter that meets a fault notes it and returns
// the default, so an architecture reads straight through and asks once, with Finish.
class ConfigReader {
 public:
  explicit ConfigReader(nlohmann::json config);

  // Lets `alias` stand for `key`, as a config class's attribute_map does.
  void Alias(const std::string& alias, const std::string& key);
  // Moves the entries of the mapping under `key`, if there is one, to the top as "key.entry".
  void Flatten(const std::string& key);
  bool Has(const std::string& key) const {
    return config_.contains(key) && !config_[key].is_null();
  }
  // Takes a key out of the config and so out of the export, and returns it or null.
  nlohmann::json Remove(const std::string& key);
  void Set(const std::string& key, nlohmann::json value);

  // A key that is missing or null takes its default.
  int64_t Size(const std::string& key, int64_t fallback, int64_t most);
  double Number(const std::string& key, double fallback, double least, double most);
  double Probability(const std::string& key, double fallback);
  bool Flag(const std::string& key, bool fallback);
  // `fallback` is empty if the key is required.
  std::string Choice(const std::string& key, const std::string& fallback,
                     const std::vector<std::string>& choices);
  kernels::Nonlinearity Activation(const std::string& key, const std::string& fallback);
  // A key of which only this value is supported. It is not added to the export.
  void Require(const std::string& key, const nlohmann::json& value);
  // The size of a head, when `heads_key` has been read.
  int64_t DivideAmong(const std::string& heads_key, const std::string& width_key);
  // A default that lies outside the vocabulary is exported as null.
  void TokenId(const std::string& key, int64_t fallback, int64_t vocabulary);
  // Keys that have no bearing on training, and go to the export as they are.
  void PassThrough(std::initializer_list<const char*> keys);

  void Refuse(const std::string& key, const std::string& why);
  const Status& status() const { return status_; }

  // The first fault, or the first key that nothing has asked for.
  Status Finish() const;
  // A checksum of the values that were read, but for those that are the defaults. So it stays the
  // same when a release learns to read another key.
  std::string Fingerprint() const { return ChecksumOf(chosen_.dump()); }
  // config.json, with the defaults filled in.
  std::string Export(const std::string& architecture) const;

 private:
  const nlohmann::json& Take(const std::string& key, nlohmann::json fallback);
  void RefuseValue(const std::string& key, const std::string& wanted);

  nlohmann::json config_;
  nlohmann::json chosen_;
  std::vector<std::string> known_;
  Status status_;
};

}  // namespace halfstep
