#include "worker/engine/parameters/weight_source.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <set>

#include "common/text.h"
#include "worker/engine/checkpoint/checkpoint.h"

namespace halfstep {
namespace {

constexpr int64_t kUploadElements = 1 << 18;

std::string MasterName(const Parameter& parameter) { return "master/" + parameter.name; }

// With its block's number in the pretrained model.
std::string Renumbered(const FileLayout& layout, const std::string& name) {
  for (const FileLayout::Stack& stack : layout.stacks) {
    if (stack.stored.empty() || !name.starts_with(stack.prefix)) continue;
    size_t digits = 0;
    const size_t block = std::stoul(name.substr(stack.prefix.size()), &digits);
    return fmt::format("{}{}{}", stack.prefix, stack.stored[block],
                       name.substr(stack.prefix.size() + digits));
  }
  return name;
}

std::vector<std::string> SpellingsOf(const FileLayout& layout, const Parameter& parameter) {
  std::vector<std::string> names = {Renumbered(layout, parameter.name)};
  if (const auto aliases = layout.aliases.find(parameter.name); aliases != layout.aliases.end())
    names.insert(names.end(), aliases->second.begin(), aliases->second.end());
  // TensorFlow's, which the first BERT files have.
  for (const auto& [now, then] :
       {std::pair<std::string, std::string>("weight", "gamma"), {"bias", "beta"}}) {
    if (names[0].ends_with("LayerNorm." + now))
      names.push_back(names[0].substr(0, names[0].size() - now.size()) + then);
  }
  for (size_t i = 0, count = names.size(); i < count; ++i) {
    if (names[i].starts_with(layout.base_prefix))
      names.push_back(names[i].substr(layout.base_prefix.size()));
  }
  return names;
}

std::string SomeOf(const std::vector<std::string>& names) {
  return names.size() == 1 ? names[0] : fmt::format("{} and {} more", names[0], names.size() - 1);
}

int64_t ElementsOf(const std::vector<int64_t>& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

StatusOr<bool> HaveEqualValues(const StoredTensors& tensors, const std::string& one,
                               const std::string& other) {
  HS_ASSIGN_OR_RETURN(const std::vector<int64_t> shape, tensors.ShapeOf(one));
  if (tensors.ShapeOf(other).value_or(std::vector<int64_t>()) != shape) return false;
  std::array<std::vector<float>, 2> values;
  for (int64_t first = 0; first < ElementsOf(shape); first += kUploadElements) {
    for (size_t i = 0; i < values.size(); ++i) {
      values[i].resize(std::min(kUploadElements, ElementsOf(shape) - first));
      HS_RETURN_IF_ERROR(tensors.Read(i == 0 ? one : other, first, values[i]));
    }
    if (values[0] != values[1]) return false;
  }
  return true;
}

}  // namespace

StatusOr<std::string> WeightSource::FindUntied(const Model& model, const StoredTensors& tensors) {
  for (const Parameter* parameter : model.parameters()) {
    if (!model.layout.aliases.contains(parameter->name)) continue;
    std::vector<std::string> names = SpellingsOf(model.layout, *parameter);
    std::erase_if(names, [&](const std::string& name) { return !tensors.Has(name); });
    const auto own = std::ranges::find_if(
        names, [&](const std::string& name) { return parameter->name.ends_with(name); });
    if (own != names.end()) std::iter_swap(names.begin(), own);
    for (size_t i = 1; i < names.size(); ++i) {
      HS_ASSIGN_OR_RETURN(const bool equal, HaveEqualValues(tensors, names[0], names[i]));
      if (!equal) return names[i];
    }
  }
  return "";
}

StatusOr<std::vector<float>> WeightSource::MeanOverTokens(const std::string& name, int64_t tokens,
                                                          int64_t width) const {
  std::vector<double> sums(width);
  std::vector<float> values;
  for (int64_t first = 0; first < tokens * width; first += kUploadElements) {
    values.resize(std::min(kUploadElements, tokens * width - first));
    HS_RETURN_IF_ERROR(pretrained_->Read(name, first, values));
    for (int64_t i = 0; i < std::ssize(values); ++i) sums[(first + i) % width] += values[i];
  }
  std::vector<float> mean(width);
  for (int64_t i = 0; i < width; ++i)
    mean[i] = static_cast<float>(sums[i] / static_cast<double>(tokens));
  return mean;
}

// It leaves `stored` as it is unless the shapes differ in their tokens alone.
Status WeightSource::Grow(const Parameter& parameter, const std::vector<int64_t>& shape,
                          Stored& stored) {
  // BART's bias is a row, in which new tokens get zeros.
  const bool is_row = parameter.shape.size() == 2 && parameter.shape[0] == 1;
  const size_t axis = is_row ? 1 : 0;
  std::vector<int64_t> grown = shape;
  if (shape.size() != parameter.shape.size() || shape[axis] < 1) return OkStatus();
  grown[axis] = std::max(shape[axis], parameter.shape[axis]);
  if (grown != parameter.shape) return OkStatus();
  first_new_token_ = shape[axis];
  stored.filling = {0};
  if (is_row) return OkStatus();
  HS_ASSIGN_OR_RETURN(stored.filling,
                      MeanOverTokens(stored.name, shape[0], stored.elements / shape[0]));
  return OkStatus();
}

Status WeightSource::UsePretrained(const Model& model, StoredTensors tensors, bool may_grow,
                                   std::vector<std::string>& notes) {
  pretrained_ = std::make_shared<const StoredTensors>(std::move(tensors));
  std::set<const Parameter*> adapters;
  for (const auto& [weight, adapter] : model.adapters)
    adapters.insert({adapter.lora_a, adapter.lora_b});
  std::vector<std::string> fresh;
  for (const Parameter* parameter : model.parameters()) {
    if (adapters.contains(parameter)) continue;
    const std::vector<std::string> spellings = SpellingsOf(model.layout, *parameter);
    const auto name = std::ranges::find_if(
        spellings, [&](const std::string& one) { return pretrained_->Has(one); });
    if (name == spellings.end()) {
      if (!MatchesAny(model.layout.optional, parameter->name))
        return Invalid("its weights lack {}, which its config calls for", spellings[0]);
      if (!parameter->frozen || parameter->initializer.deviation > 0)
        fresh.push_back(parameter->name);
      continue;
    }
    HS_ASSIGN_OR_RETURN(const std::vector<int64_t> shape, pretrained_->ShapeOf(*name));
    Stored& stored = stored_[parameter] = {*name, ElementsOf(shape)};
    if (shape != parameter->shape && may_grow && std::ranges::count(model.by_token, parameter) > 0)
      HS_RETURN_IF_ERROR(Grow(*parameter, shape, stored));
    if (shape != parameter->shape && stored.filling.empty())
      return Invalid("its {} is [{}], but the config makes that [{}]", *name,
                     fmt::join(shape, ", "), fmt::join(parameter->shape, ", "));
  }
  if (!fresh.empty())
    notes.push_back(fmt::format("model.pretrained lacks {}, which start afresh", SomeOf(fresh)));
  return SortLeftovers(model, notes);
}

Status WeightSource::UseAdapter(const Model& model, PeftAdapter adapter) {
  size_t used = 0;
  for (const Parameter* parameter : model.parameters()) {
    const auto stored = adapter.stored_names.find(parameter->name);
    if (stored == adapter.stored_names.end()) {
      if (parameter->name.find(".lora_") == std::string::npos) continue;
      return Invalid("it lacks {}", parameter->name);
    }
    ++used;
    HS_ASSIGN_OR_RETURN(const std::vector<int64_t> shape, adapter.tensors.ShapeOf(stored->second));
    if (shape != parameter->shape)
      return Invalid("its {} is [{}], but this model needs [{}]; was it made for another?",
                     stored->second, fmt::join(shape, ", "), fmt::join(parameter->shape, ", "));
    if (adapter.copies_modules && model.layout.aliases.contains(parameter->name))
      return AsUnsupported(Invalid("its modules_to_save untie {}", parameter->name));
  }
  if (used < adapter.stored_names.size())
    return AsUnsupported(Invalid("it has tensors that this model has no place for"));
  adapter_ = std::make_shared<const PeftAdapter>(std::move(adapter));
  return OkStatus();
}

Status WeightSource::SortLeftovers(const Model& model, std::vector<std::string>& notes) {
  const FileLayout& layout = model.layout;
  // Constants that early releases of transformers saved, and the blocks that model.layers leaves
  // out.
  std::vector<std::string> expected = {"*.attn.bias", "*.attention.bias", "*.masked_bias",
                                       "*.inv_freq",  "*.position_ids",   "*coder.version"};
  for (const FileLayout::Stack& stack : layout.stacks) {
    if (!stack.stored.empty()) expected.push_back(stack.prefix + "*");
  }
  std::set<std::string> known;
  for (const Parameter* parameter : model.parameters()) {
    for (const std::string& name : SpellingsOf(layout, *parameter)) known.insert(name);
  }
  std::vector<std::string> unused;
  for (const std::string& name : pretrained_->Names()) {
    const std::string whole = layout.base_prefix + name;
    if (known.contains(name) || MatchesAny(expected, name) || MatchesAny(expected, whole)) continue;
    if (MatchesAny(layout.carried, name) || MatchesAny(layout.carried, whole)) {
      HS_ASSIGN_OR_RETURN(std::vector<int64_t> shape, pretrained_->ShapeOf(name));
      // They are small, and read now they cannot change before the export.
      std::vector<float> values(ElementsOf(shape));
      HS_RETURN_IF_ERROR(pretrained_->Read(name, 0, values));
      carried_->push_back(
          {MatchesAny(layout.carried, name) ? name : whole, std::move(shape), std::move(values)});
    } else {
      unused.push_back(name);
    }
  }
  if (!unused.empty())
    notes.push_back(fmt::format(
        "model.pretrained has {}, which this model neither uses nor exports", SomeOf(unused)));
  return OkStatus();
}

Status WeightSource::UseCheckpoints(const Model& model, std::span<const Path> folders,
                                    const std::function<void()>& progress) {
  checkpoints_.clear();
  for (const Path& folder : folders) {
    HS_ASSIGN_OR_RETURN(StoredTensors tensors, OpenCheckpoint(folder, progress));
    for (const Parameter* parameter : model.parameters()) {
      const std::string name = MasterName(*parameter);
      if (tensors.Has(name)
              ? tensors.ShapeOf(name).value_or(std::vector<int64_t>()) != parameter->shape
              : !parameter->frozen)
        return Error(StatusCode::kDataLoss, "{} does not have the model's {}", folder.string(),
                     parameter->name);
    }
    checkpoints_.push_back(std::make_shared<const StoredTensors>(std::move(tensors)));
  }
  return OkStatus();
}

Status WeightSource::ReadPretrained(const Stored& stored, int64_t first,
                                    std::span<float> out) const {
  const int64_t held = std::clamp<int64_t>(stored.elements - first, 0, std::ssize(out));
  const Status read = pretrained_->Read(stored.name, first, out.first(held));
  if (!read.ok()) return Invalid("model.pretrained: {}", Message(read));
  for (int64_t i = held; i < std::ssize(out); ++i)
    out[i] = stored.filling[(first + i) % std::ssize(stored.filling)];
  if (std::ranges::all_of(out, [](float value) { return std::isfinite(value); })) return OkStatus();
  return Invalid("model.pretrained: its {} has a value that is not finite", stored.name);
}

Status WeightSource::Read(const Parameter& parameter, int64_t first, std::span<float> out) const {
  const std::string master = MasterName(parameter);
  if (!checkpoints_.empty() && std::ranges::all_of(checkpoints_, [&](const auto& checkpoint) {
        return checkpoint->Has(master);
      })) {
    std::vector<double> sums(out.size());
    for (const auto& checkpoint : checkpoints_) {
      HS_RETURN_IF_ERROR(checkpoint->Read(master, first, out));
      for (size_t i = 0; i < out.size(); ++i) sums[i] += out[i];
    }
    for (size_t i = 0; i < out.size(); ++i)
      out[i] = static_cast<float>(sums[i] / static_cast<double>(checkpoints_.size()));
  } else if (adapter_ && adapter_->stored_names.contains(parameter.name)) {
    return adapter_->tensors.Read(adapter_->stored_names.at(parameter.name), first, out);
  } else if (const auto stored = stored_.find(&parameter); stored != stored_.end()) {
    return ReadPretrained(stored->second, first, out);
  } else {
    FillNormal(ChildKey(ChildKey(*seed_, "weights"), parameter.name), first,
               parameter.initializer.deviation, out);
    for (float& value : out) value += static_cast<float>(parameter.initializer.mean);
  }
  return OkStatus();
}

Status WeightSource::Upload(Device& device, const Parameter& parameter, int64_t first,
                            const Tensor& to,
                            const std::function<Status(std::span<const float>)>& inspect) const {
  const Tensor row = Tensor::Dense(to.data, to.dtype, 1, to.elements());
  const Array staging = device.Allocate(DType::kF32, 1, kUploadElements);
  std::vector<float> values;
  for (int64_t done = 0; seed_ && done < row.columns && device.status().ok();
       done += kUploadElements) {
    const int64_t count = std::min(kUploadElements, row.columns - done);
    values.resize(count);
    HS_RETURN_IF_ERROR(Read(parameter, first + done, values));
    if (inspect) HS_RETURN_IF_ERROR(inspect(values));
    device.Upload(std::as_bytes(std::span(values)), staging.Columns({0, count}));
    device.Run(
        kernels::Axpby{.x = staging.Columns({0, count}), .out = row.Columns({done, done + count})});
  }
  return OkStatus();
}

}  // namespace halfstep
