#include "worker/engine/parameters/export.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <set>

#include "common/storage/model_files.h"
#include "worker/engine/checkpoint/checkpoint.h"
#include "worker/engine/parameters/frozen_weights.h"

namespace halfstep {
namespace {

class WeightReader {
 public:
  WeightReader(Device& device, const Model& model, const WeightSource& source, Trained trained)
      : device_(device), model_(model), source_(source), trained_(trained) {}

  Status Read(const Parameter& parameter, int64_t first, std::span<float> out) {
    if (parameter.frozen || trained_ == Trained::kInSource)
      return source_.Read(parameter, first, out);
    const Tensor row =
        Tensor::Dense(parameter.master.data, parameter.master.dtype, 1, parameter.elements());
    return DownloadAsFloats(device_, row.Columns({first, first + std::ssize(out)}),
                            std::as_writable_bytes(out));
  }

  Status ReadMerged(const Parameter& parameter, int64_t first, std::span<float> out) {
    HS_RETURN_IF_ERROR(Read(parameter, first, out));
    if (parameter.frozen) {
      if (first == 0) values_ = Checksum();
      values_.Add(std::as_bytes(out));
      if (first + std::ssize(out) == parameter.elements())
        frozen_fingerprint_ += FingerprintTerm(parameter, values_);
    }
    const auto adapter = model_.adapters.find(&parameter);
    return adapter == model_.adapters.end()
               ? OkStatus()
               : AddAdapter(parameter.columns(), adapter->second, first, out);
  }

  // Of the frozen weights that were read.
  uint64_t frozen_fingerprint() const { return frozen_fingerprint_; }

 private:
  StatusOr<Array> InFloats(const Parameter& parameter) {
    std::vector<float> values(parameter.elements());
    HS_RETURN_IF_ERROR(Read(parameter, 0, values));
    Array array = device_.Allocate(DType::kF32, parameter.rows(), parameter.columns());
    device_.Upload(std::as_bytes(std::span(values)), array);
    return array;
  }

  // It computes only the rows that these elements are in.
  Status AddAdapter(int64_t width, const Adapter& adapter, int64_t first, std::span<float> values) {
    if (first == 0) {
      HS_ASSIGN_OR_RETURN(down_, InFloats(*adapter.lora_a));
      HS_ASSIGN_OR_RETURN(up_, InFloats(*adapter.lora_b));
    }
    const Range rows{first / width, CeilDiv(first + std::ssize(values), width)};
    const Array product = device_.Allocate(DType::kF32, rows.size(), width);
    device_.Run(kernels::Matmul{.a = adapter.transposed ? down_.Columns(rows) : up_.Rows(rows),
                                .b = adapter.transposed ? up_ : down_,
                                .transpose_a = adapter.transposed,
                                .transpose_b = adapter.transposed,
                                .out = product});
    std::vector<float> change(product.elements());
    HS_RETURN_IF_ERROR(device_.Download(product, std::as_writable_bytes(std::span(change))));
    for (size_t i = 0; i < values.size(); ++i)
      values[i] += adapter.scale * change[first % width + i];
    return OkStatus();
  }

  Device& device_;
  const Model& model_;
  const WeightSource& source_;
  const Trained trained_;
  Array down_;  // Of the weight in hand.
  Array up_;
  Checksum values_;
  uint64_t frozen_fingerprint_ = 0;
};

}  // namespace

StatusOr<std::vector<v1::ExportedFile>> ExportModel(Device& device, const Model& model,
                                                    const WeightSource& source, Trained trained,
                                                    uint64_t frozen_fingerprint, DType dtype,
                                                    SmallFiles files, const Path& folder) {
  std::set<const Parameter*> merged;
  for (const auto& [weight, adapter] : model.adapters)
    merged.insert({adapter.lora_a, adapter.lora_b});
  std::vector<Parameter*> parameters = model.parameters();
  std::erase_if(parameters, [&](const Parameter* parameter) { return merged.contains(parameter); });
  std::vector<TensorInfo> infos;
  infos.reserve(parameters.size() + source.carried().size());
  for (const Parameter* parameter : parameters)
    infos.push_back({parameter->name, dtype, parameter->shape});
  for (const WeightSource::Carried& tensor : source.carried())
    infos.push_back({tensor.name, dtype, tensor.shape});

  nlohmann::json config = nlohmann::json::parse(model.config_json);
  // Its names in transformers 5 and 4.
  config["dtype"] = config["torch_dtype"] = dtype == DType::kF32   ? "float32"
                                            : dtype == DType::kF16 ? "float16"
                                                                   : "bfloat16";
  files[kConfigFile] = config.dump(2) + "\n";

  WeightReader reader(device, model, source, trained);
  const auto read = [&](size_t index, int64_t first, std::span<float> out) {
    device.NoteActivity();
    if (index < parameters.size()) return reader.ReadMerged(*parameters[index], first, out);
    std::copy_n(source.carried()[index - parameters.size()].values.begin() + first, out.size(),
                out.begin());
    return OkStatus();
  };
  HS_ASSIGN_OR_RETURN(std::vector<v1::ExportedFile> written,
                      WriteModelFolder(folder / kWeightsFile, infos, read, files));
  if (reader.frozen_fingerprint() != frozen_fingerprint)
    return Invalid(
        "model.pretrained no longer has the frozen weights that the job trained with; put them "
        "back, and resume the job");
  return written;
}

StatusOr<std::vector<v1::ExportedFile>> ExportAdapter(Device& device, const Model& model,
                                                      const WeightSource& source, Trained trained,
                                                      DType dtype, const SmallFiles& files,
                                                      const Path& folder) {
  std::vector<const Parameter*> parameters;
  std::vector<TensorInfo> infos;
  for (const Parameter* parameter : model.parameters()) {
    const bool has_grown =
        source.first_new_token() && std::ranges::count(model.by_token, parameter) > 0;
    if (parameter->frozen && !has_grown) continue;
    parameters.push_back(parameter);
    infos.push_back({PeftNameOf(model, *parameter), dtype, parameter->shape});
  }
  WeightReader reader(device, model, source, trained);
  const auto read = [&](size_t index, int64_t first, std::span<float> out) {
    device.NoteActivity();
    return reader.Read(*parameters[index], first, out);
  };
  return WriteModelFolder(folder / kAdapterWeightsFile, infos, read, files);
}

}  // namespace halfstep
