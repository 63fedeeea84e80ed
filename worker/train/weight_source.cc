#include "worker/train/weight_source.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "common/text.h"
#include "worker/io/checkpoint.h"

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

}  // namespace

Status WeightSource::UsePretrained(const Model& model, StoredTensors tensors,
                                   std::vector<std::string>& notes) {
  pretrained_ = std::make_shared<const StoredTensors>(std::move(tensors));
  std::set<const Parameter*> adapters;
  for (const auto& [weight, adapter] : model.adapters) adapters.insert({adapter.down, adapter.up});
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
    if (shape != parameter->shape)
      return Invalid("its {} is [{}], but the config makes that [{}]", *name,
                     fmt::join(shape, ", "), fmt::join(parameter->shape, ", "));
    stored_names_[parameter] = *name;
  }
  if (!fresh.empty())
    notes.push_back(fmt::format("model.pretrained lacks {}, which start afresh", SomeOf(fresh)));
  return SortLeftovers(model, notes);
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
      carried_.push_back({MatchesAny(layout.carried, name) ? name : whole, name, std::move(shape)});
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
  } else if (const auto stored = stored_names_.find(&parameter); stored != stored_names_.end()) {
    const Status read = pretrained_->Read(stored->second, first, out);
    if (!read.ok()) return Invalid("model.pretrained: {}", Message(read));
    if (!std::ranges::all_of(out, [](float value) { return std::isfinite(value); }))
      return Invalid("model.pretrained: its {} has a value that is not finite", stored->second);
  } else {
    FillNormal(ChildKey(ChildKey(*seed_, "weights"), parameter.name), first,
               parameter.initializer.deviation, out);
    for (float& value : out) value += static_cast<float>(parameter.initializer.mean);
  }
  return OkStatus();
}

Status WeightSource::Upload(Device& device, const Parameter& parameter, int64_t first,
                            const Tensor& to,
                            const std::function<Status(std::span<const float>)>& see) const {
  const Tensor row = Tensor::Dense(to.data, to.dtype, 1, to.elements());
  const Array staging = device.Allocate(DType::kF32, 1, kUploadElements);
  std::vector<float> values;
  for (int64_t done = 0; seed_ && done < row.columns && device.status().ok();
       done += kUploadElements) {
    const int64_t count = std::min(kUploadElements, row.columns - done);
    values.resize(count);
    HS_RETURN_IF_ERROR(Read(parameter, first + done, values));
    if (see) HS_RETURN_IF_ERROR(see(values));
    device.Upload(std::as_bytes(std::span(values)), staging.Columns({0, count}));
    device.Run(
        kernels::Axpby{.x = staging.Columns({0, count}), .out = row.Columns({done, done + count})});
  }
  return OkStatus();
}

}  // namespace halfstep
