#include "worker/engine/generate/decoder.h"

#include <algorithm>
#include <cmath>

#include "worker/engine/checkpoint/checkpoint.h"

namespace halfstep {

Status Decoder::Begin(const Ids& prompt, int64_t count, int64_t max_steps,
                      std::span<const Ids> sources) {
  host_.Clear();
  for (const Ids& source : sources) host_.source.Append(source, 0);
  for (int64_t i = 0; i < count; ++i) {
    host_.tokens.Append(prompt, 0);
    host_.scored.push_back(host_.tokens.offsets.back() - 1);
  }
  length_ = static_cast<int32_t>(prompt.size());
  cache_.emplace(device_, host_.tokens.offsets, count * (length_ + max_steps));
  return Run(0);
}

Status Decoder::Step(std::span<const int32_t> tokens, std::span<const int32_t> parents) {
  host_.tokens.Clear();
  host_.scored.clear();
  for (const int32_t& token : tokens) host_.tokens.Append({&token, 1}, 0, length_);
  ++length_;
  cache_->Advance(parents);
  return Run(static_cast<int64_t>(model_.encoder_segments()));
}

Status Decoder::Read(const Ids& tokens, const Ids& places) {
  host_.Clear();
  host_.tokens.Append(tokens, 0);
  host_.types.resize(tokens.size());
  host_.scored = places;
  cache_.reset();
  return Run(0);
}

StatusOr<Array> Decoder::ComputeLogits(const Batch& batch, int64_t first) {
  const auto [transport, pipeline] = std::pair(stage_.transport, stage_.pipeline);
  const Range own{std::max(first, stage_.segments.begin), stage_.segments.end};
  const bool is_last = own.end == std::ssize(model_.segments());
  Bundle bundle;
  if (own.begin > first) {
    StageTransport::Payload incoming;
    bundle = transport->Expect(tape_, batch, own.begin, incoming);
    transport->Exchange(*pipeline, pipeline->rank() - 1, {}, incoming);
  }
  for (int64_t segment = own.begin; segment < own.end; ++segment)
    bundle = model_.segments()[segment].forward(tape_, batch, bundle);
  if (transport == nullptr) return bundle.scores;
  if (!is_last && own.end > first)
    transport->Exchange(*pipeline, pipeline->rank() + 1, transport->Pack(bundle, batch, own.end),
                        {});

  Array logits = device_.Allocate(
      DType::kF32, (batch.scored.columns > 0 ? batch.scored : batch.tokens.ids).columns,
      model_.vocabulary);
  HS_RETURN_IF_ERROR(device_.status());
  if (is_last) device_.Run(kernels::Axpby{.x = bundle.scores, .out = logits});
  pipeline->Broadcast(logits, pipeline->size() - 1);
  pipeline->Join();
  return logits;
}

Status Decoder::Run(int64_t first) {
  Batch batch = staged_.Upload(host_);
  batch.cache = cache_ ? &*cache_ : nullptr;
  if (const int64_t sources = std::ssize(host_.source.offsets) - 1; sources > 0) {
    std::vector<int32_t> readers(sources + 1);
    for (int64_t i = 0; i <= sources; ++i)
      readers[i] = static_cast<int32_t>(i * std::ssize(host_.tokens.ids) / sources);
    batch.readers = staged_.Upload(readers);
  }
  tape_.Begin(recipe_, /*training=*/false);
  HS_ASSIGN_OR_RETURN(const Array logits, ComputeLogits(batch, first));
  const int64_t rows = logits.rows;
  const Array zeros = device_.Allocate(DType::kI32, 1, rows);
  const Array losses = device_.Allocate(DType::kF32, rows, 2);
  device_.Zero(zeros);
  device_.Run(kernels::CrossEntropy{.logits = logits, .targets = zeros, .results = losses});
  logits_.resize(rows * model_.vocabulary);
  losses_.resize(2 * rows);
  HS_RETURN_IF_ERROR(DownloadAsFloats(device_, logits, std::as_writable_bytes(std::span(logits_))));
  HS_RETURN_IF_ERROR(device_.Download(losses, std::as_writable_bytes(std::span(losses_))));
  if (stage_.pipeline != nullptr) HS_RETURN_IF_ERROR(stage_.pipeline->status());
  if (std::ranges::all_of(losses_, [](float loss) { return std::isfinite(loss); }))
    return OkStatus();
  return Error(StatusCode::kAborted,
               "the model's logits are not finite under {}; try another precision.recipe",
               recipe_.name);
}

}  // namespace halfstep
