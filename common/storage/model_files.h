// The files of an exported model, in a folder where people keep files of their own too.

#pragma once

#include <array>
#include <span>
#include <string>

#include "common/files.h"
#include "halfstep/v1/job.pb.h"

namespace halfstep {

inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";
inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
// Beside an adapter: the keys of its base's config that it was trained with other values for.
inline constexpr const char* kConfigChangesFile = "config_changes.json";
// The subfolder of an export's staging folder that has the export's PEFT adapter.
inline constexpr const char* kStagedAdapter = ".adapter";
// A model has one of these: its weights, the index of their shards, or a PEFT adapter.
inline constexpr std::array kWeightsFiles = {kWeightsFile, "model.safetensors.index.json",
                                             kAdapterWeightsFile};
inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kGenerationConfigFile = "generation_config.json";
inline constexpr std::array kTokenizerFiles = {"tokenizer.json",
                                               "tokenizer_config.json",
                                               "special_tokens_map.json",
                                               "added_tokens.json",
                                               "chat_template.jinja",
                                               "vocab.json",
                                               "merges.txt",
                                               "vocab.txt",
                                               "tokenizer.model",
                                               "spiece.model"};

// Returns whether the folder `model` has any of kWeightsFiles.
bool HasWeights(const Path& model);

// Returns the model that a user means by `folder`: its subfolder model/ if it is a run folder.
Path ModelIn(const Path& folder);

// Durably moves an export from `staging` into `model`. `written` lists the files that exports have
// put there. Those that the new export lacks are deleted. A file that someone else has put there or
// edited is renamed if it is in the way, and otherwise stays.
Status InstallModel(const Path& staging, const Path& model,
                    std::span<const v1::ExportedFile> written);

// Moves the PEFT adapter of the export in `staging` into `adapter`, by the rules of InstallModel.
// If the export has none, the files `written` for an earlier one are deleted.
Status InstallAdapter(const Path& staging, const Path& adapter,
                      std::span<const v1::ExportedFile> written);

// Renames the tokenizer and generation files in the folder `model` that are not among `names`, the
// files of the model that has just replaced another there. Use this for a folder with no list of
// what exports wrote.
Status SetAsideOtherModelsFiles(const Path& model, std::span<const std::string> names);

// Returns whether the file `path` begins as the safetensors that Halfstep writes do.
bool IsHalfstepsWeights(const Path& path);

// Deletes the files `written` from the folder `model`, and the folder too if that leaves it empty.
Status RemoveModel(const Path& model, std::span<const v1::ExportedFile> written);

}  // namespace halfstep
