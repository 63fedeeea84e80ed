#include "worker/generate/decoder.h"

#include <algorithm>
#include <cmath>

#include "worker/io/checkpoint.h"

namespace halfstep {

Status Decoder::Begin(const Ids& prompt, int64_t count, int64_t most_steps,
                      std::span<const Ids> sources) {
  host_.Clear();
  for (const Ids& source : sources) host_.source.Append(source, 0);
  for (int64_t i = 0; i < count; ++i) {
    host_.tokens.Append(prompt, 0);
    host_.scored.push_back(host_.tokens.offsets.back() - 1);
  }
  length_ = static_cast<int32_t>(prompt.size());
  cache_.emplace(device_, host_.tokens.offsets, count * (length_ + most_steps));
  return Run(0);
}

Status Decoder::Step(std::span<const int32_t> tokens, std::span<const int32_t> parents) {
  host_.tokens.Clear();
  host_.scored.clear();
  for (const int32_t& token : tokens) host_.tokens.Append({&token, 1}, 0, length_);
  ++length_;
  cache_->Advance(parents);
  return Run(model_.encoder_segments());
}

Status Decoder::Read(const Ids& tokens, const Ids& places) {
  host_.Clear();
  host_.tokens.Append(tokens, 0);
  host_.types.resize(tokens.size());
  host_.scored = places;
  cache_.reset();
  return Run(0);
}

Status Decoder::Run(size_t first) {
  Batch batch = staged_.Upload(host_);
  batch.cache = cache_ ? &*cache_ : nullptr;
  if (const int64_t sources = std::ssize(host_.source.offsets) - 1; sources > 0) {
    std::vector<int32_t> readers(sources + 1);
    for (int64_t i = 0; i <= sources; ++i)
      readers[i] = static_cast<int32_t>(i * std::ssize(host_.tokens.ids) / sources);
    batch.readers = staged_.Upload(readers);
  }
  tape_.Begin(recipe_, /*training=*/false);
  Bundle bundle{.memory = memory_};
  for (size_t segment = first; segment < model_.segments().size(); ++segment) {
    if (segment == model_.encoder_segments()) memory_ = bundle.memory;
    bundle = model_.segments()[segment].forward(tape_, batch, bundle);
  }

  const int64_t rows = bundle.scores.rows;
  const Array zeros = device_.Allocate(DType::kI32, 1, rows);
  const Array losses = device_.Allocate(DType::kF32, rows, 2);
  device_.Zero(zeros);
  device_.Run(kernels::CrossEntropy{.logits = bundle.scores, .targets = zeros, .results = losses});
  logits_.resize(rows * model_.vocabulary);
  losses_.resize(2 * rows);
  HS_RETURN_IF_ERROR(
      DownloadAsFloats(device_, bundle.scores, std::as_writable_bytes(std::span(logits_))));
  HS_RETURN_IF_ERROR(device_.Download(losses, std::as_writable_bytes(std::span(losses_))));
  if (std::ranges::all_of(losses_, [](float loss) { return std::isfinite(loss); }))
    return OkStatus();
  return Error(StatusCode::kAborted,
               "the model's logits are not finite under {}; try another precision.recipe",
               recipe_.name);
}

}  // namespace halfstep
