#include "worker/train/export.h"

#include <nlohmann/json.hpp>

#include <set>

namespace halfstep {
namespace {

// Adds the adapter's product to the weight's elements from `first` on. It computes only their rows.
Status AddAdapter(Device& device, const Parameter& weight, const Adapter& adapter, int64_t first,
                  std::span<float> values) {
  const int64_t width = weight.columns();
  const Range rows{first / width, CeilDiv(first + std::ssize(values), width)};
  const Array product = device.Allocate(DType::kF32, rows.size(), width);
  const Tensor& down = adapter.down->master;
  const Tensor& up = adapter.up->master;
  device.Run(kernels::Matmul{.a = adapter.transposed ? down.Columns(rows) : up.Rows(rows),
                             .b = adapter.transposed ? up : down,
                             .transpose_a = adapter.transposed,
                             .transpose_b = adapter.transposed,
                             .out = product});
  std::vector<float> change(product.elements());
  HS_RETURN_IF_ERROR(device.Download(product, std::as_writable_bytes(std::span(change))));
  for (size_t i = 0; i < values.size(); ++i) values[i] += adapter.scale * change[first % width + i];
  return OkStatus();
}

}  // namespace

Status ExportModel(Device& device, const Model& model, const ParameterStore& store, DType dtype,
                   SmallFiles files, const Path& folder) {
  std::set<const Parameter*> merged;
  for (const auto& [weight, adapter] : model.adapters) merged.insert({adapter.down, adapter.up});
  std::vector<Parameter*> parameters = model.parameters();
  std::erase_if(parameters, [&](const Parameter* parameter) { return merged.contains(parameter); });
  const WeightSource& source = store.source();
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
  files["config.json"] = config.dump(2) + "\n";

  const auto read = [&](size_t index, int64_t first, std::span<float> out) {
    device.NoteActivity();
    if (index >= parameters.size())
      return source.Read(source.carried()[index - parameters.size()], first, out);
    const Parameter& parameter = *parameters[index];
    const Tensor row =
        Tensor::Dense(parameter.master.data, parameter.master.dtype, 1, parameter.elements());
    HS_RETURN_IF_ERROR(parameter.frozen
                           ? source.Read(parameter, first, out)
                           : DownloadAsFloats(device, row.Columns({first, first + std::ssize(out)}),
                                              std::as_writable_bytes(out)));
    const auto adapter = model.adapters.find(&parameter);
    return adapter == model.adapters.end()
               ? OkStatus()
               : AddAdapter(device, parameter, adapter->second, first, out);
  };
  return WriteModelFolder(folder, infos, read, files);
}

}  // namespace halfstep
