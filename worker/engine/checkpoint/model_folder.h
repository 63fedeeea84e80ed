// Hugging Face folders, as they are downloaded and as `transformers` reads them.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <functional>

#include "common/sandbox.h"
#include "common/storage/model_files.h"
#include "worker/engine/checkpoint/stored_tensors.h"

namespace halfstep {

// The content of small files, by name.
using SmallFiles = std::map<std::string, std::string>;

// A Hugging Face model's folder, which is read only through a sandbox.
class ModelFolder {
 public:
  // Finds `name` as a path in `sandbox`, or else as a model in this machine's Hugging Face cache,
  // at `revision` if that is not empty.
  static StatusOr<ModelFolder> Find(const std::string& name, const Sandbox& sandbox,
                                    const std::string& revision = "");

  // Returns the commit of a model from the Hugging Face cache, or else an empty string.
  const std::string& commit() const { return commit_; }

  // Returns whether the folder has an entry called `name`, even a broken link.
  bool Has(const std::string& name) const;
  // Parses config.json.
  StatusOr<nlohmann::json> ReadConfig() const;
  // Opens model.safetensors, or else the shards that its index names. Pickled weights are refused.
  StatusOr<StoredTensors> OpenWeights() const;
  // Opens the weights of a PEFT adapter.
  StatusOr<StoredTensors> OpenAdapterWeights() const;
  // Parses the folder's file `name`, which holds a JSON object.
  StatusOr<nlohmann::json> ReadJson(const std::string& name) const;
  // Adds the folder's tokenizer files and chat templates, if any, to `files`.
  Status ReadTokenizerFiles(SmallFiles& files) const;
  // Adds generation_config.json to `files`, if the folder has one.
  Status ReadGenerationConfig(SmallFiles& files) const {
    return ReadIfThere(kGenerationConfigFile, files);
  }

 private:
  ModelFolder(Path path, Sandbox sandbox, std::string commit = "")
      : path_(std::move(path)), sandbox_(std::move(sandbox)), commit_(std::move(commit)) {}
  // Moves the templates that have files of their own into the list of named ones in
  // tokenizer_config.json. `transformers` reads both forms alike, and an export has no subfolders.
  Status GatherChatTemplates(SmallFiles& files) const;
  Status ReadIfThere(const std::string& name, SmallFiles& files) const;
  Status ExplainMissingWeights() const;

  Path path_;
  Sandbox sandbox_;
  std::string commit_;
};

// Adds a tokenizer's files to `files`. `name` is a tokenizer.json under any file name, or anything
// that ModelFolder::Find takes.
Status ReadTokenizerFiles(const std::string& name, const Sandbox& sandbox, SmallFiles& files);

// Fills `out` with the elements of tensor number `index` from `first` on. Calls come in order.
using FloatSource = std::function<Status(size_t index, int64_t first, std::span<float> out)>;

// Writes the safetensors file `weights`, in the types that `tensors` name, and `files` beside it.
// Returns every file's name and checksum.
StatusOr<std::vector<v1::ExportedFile>> WriteModelFolder(const Path& weights,
                                                         std::span<const TensorInfo> tensors,
                                                         const FloatSource& source,
                                                         const SmallFiles& files);

}  // namespace halfstep
