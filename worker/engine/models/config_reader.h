#pragma once

#include <nlohmann/json.hpp>

#include <initializer_list>
#include <string>
#include <vector>

#include "common/checksum.h"
#include "common/status.h"
#include "kernels/kernels.h"

namespace halfstep {

// ConfigReader reads a Hugging Face config into typed values. A getter that meets a fault records
// the fault and returns the default, so an architecture reads straight through and checks once,
// with Finish. In Size, Number, Probability, Flag, Choice and Activation, a `key` that is missing
// or null takes the value `fallback`, and any other value enters the fingerprint.
class ConfigReader {
 public:
  // Takes `config`, and accepts the bookkeeping and generation keys that any config.json may have.
  explicit ConfigReader(nlohmann::json config);

  // Lets `alias` stand for `key`, as a config class's attribute_map does.
  void Alias(const std::string& alias, const std::string& key);
  // Moves the entries of the mapping under `key`, if there is one, to the top as "key.entry".
  void Flatten(const std::string& key);
  // Returns whether `key` is present and not null.
  bool Has(const std::string& key) const {
    return config_.contains(key) && !config_[key].is_null();
  }
  // Accepts `key` and returns its unchecked value, which may be null, or `fallback` if `key` is
  // missing. The value stays out of the fingerprint, and the export keeps `key` as it was.
  nlohmann::json Peek(const std::string& key, const nlohmann::json& fallback);
  // Takes `key` out of the config and so out of the export, and returns its value or null.
  nlohmann::json Remove(const std::string& key);
  // Sets `key` to `value`, for later getters and for the export.
  void Set(const std::string& key, nlohmann::json value);

  // Reads `key` as a whole number from 1 to `max`.
  int64_t Size(const std::string& key, int64_t fallback, int64_t max);
  // Reads `key` as a number from `min` to `max`.
  double Number(const std::string& key, double fallback, double min, double max);
  // Reads `key` as a dropout probability, from 0 to 0.999.
  double Probability(const std::string& key, double fallback);
  // Reads `key` as true or false.
  bool Flag(const std::string& key, bool fallback);
  // Reads `key` as one of `choices`, in any case. An empty `fallback` makes `key` required.
  std::string Choice(const std::string& key, const std::string& fallback,
                     const std::vector<std::string>& choices);
  // Reads `key` as the name of an activation function in `transformers`, such as "silu".
  kernels::Nonlinearity Activation(const std::string& key, const std::string& fallback);
  // Refuses `key` unless it is missing, null or `value`. A missing key stays out of the export.
  void Require(const std::string& key, const nlohmann::json& value);
  // Returns the value of `total_key` over that of `heads_key`, and refuses `heads_key` if there is
  // a remainder. Size must have read both keys.
  int64_t DivideAmong(const std::string& heads_key, const std::string& total_key);
  // Accepts the token id `key`. A missing id is exported as `fallback`, or as null if `fallback` is
  // not below `vocab_size`.
  void TokenId(const std::string& key, int64_t fallback, int64_t vocab_size);
  // Accepts `keys`, which have no bearing on training and go to the export unchanged.
  void PassThrough(std::initializer_list<const char*> keys);

  // Records the fault "model.config.`key` `why`", unless there is an earlier fault.
  void Refuse(const std::string& key, const std::string& why);
  // As Refuse, for a value that `transformers` may well take.
  void RefuseAsUnsupported(const std::string& key, const std::string& why);
  // Returns the first fault so far, without looking for unknown keys.
  const Status& status() const { return status_; }

  // Returns an error for the first key that nothing has read, or else the first fault.
  Status Finish() const;
  // Returns a checksum of the values that were read and differ from their defaults. Checkpoints
  // store the checksum, and it stays the same when a release learns to read another key.
  std::string Fingerprint() const { return ChecksumOf(chosen_.dump()); }
  // Returns config.json for the `transformers` class `architecture`, with the defaults filled in.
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
