#include "worker/engine/pipeline/stage_transport.h"

#include <algorithm>

namespace halfstep {
namespace {

// A payload moves in pieces of this size, so that a rank needs no more than that to take part.
constexpr int64_t kPieceBytes = 4 << 20;

Array DenseArray(Tape& tape, DType dtype, int64_t rows, int64_t columns) {
  Array array = tape.NewArray(dtype, rows, columns);
  array.stride = columns;
  return array;
}

bool CarriesMemory(const Batch& batch) {
  return batch.cache == nullptr || batch.cache->is_first_step();
}

std::vector<Tensor> PiecesOf(const StageTransport::Payload& payload, std::byte* spare) {
  std::vector<Tensor> pieces;
  for (const Array& array : payload) {
    for (int64_t offset = 0; offset < array.bytes(); offset += kPieceBytes) {
      const int64_t elements = std::min(kPieceBytes, array.bytes() - offset) / SizeOf(array.dtype);
      pieces.push_back(
          Tensor::Dense(array ? array.data + offset : spare, array.dtype, 1, elements));
    }
  }
  return pieces;
}

}  // namespace

StageTransport::StageTransport(Device& device, const Model& model)
    : device_(device), model_(model), spare_(device.Allocate(DType::kF32, 2, kPieceBytes / 4)) {
  device.Zero(spare_);
  const auto is_trained = [](const Segment& segment) {
    return std::ranges::count(segment.parameters, false, &Parameter::frozen) > 0;
  };
  first_trained_ = std::ranges::find_if(model.segments(), is_trained) - model.segments().begin();
}

StageTransport::Members StageTransport::Crossing(int64_t boundary, bool with_memory) const {
  const auto encoder = static_cast<int64_t>(model_.encoder_segments());
  Members members;
  if (boundary != encoder) members.push_back(&Bundle::hidden);
  // The head does not read it.
  if (with_memory && encoder > 0 && boundary >= encoder &&
      boundary + 1 < std::ssize(model_.segments()))
    members.push_back(&Bundle::memory);
  return members;
}

Array StageTransport::Dense(const Array& array) const {
  if (array.dense()) return array;
  Array dense = device_.Allocate(array.dtype, array.rows, array.columns);
  device_.Run(kernels::Axpby{.x = array, .out = dense});
  return dense;
}

Bundle StageTransport::Expect(Tape& tape, const Batch& batch, int64_t boundary,
                              Payload& payload) const {
  Bundle bundle;
  for (const auto member : Crossing(boundary, CarriesMemory(batch))) {
    const bool is_memory = member == &Bundle::memory;
    const Tokens& tokens = is_memory || boundary < static_cast<int64_t>(model_.encoder_segments())
                               ? batch.source
                               : batch.tokens;
    const size_t maker = is_memory ? model_.encoder_segments() - 1 : boundary - 1;
    tape.monitors().EnterSegment(maker);
    Variable& variable = bundle.*member = tape.NewVariable(
                             model_.segments()[maker].name,
                             is_memory ? tape.recipe().activations : tape.recipe().stream,
                             tokens.ids.columns, model_.hidden_size, boundary > first_trained_);
    variable.value.stride = model_.hidden_size;
    payload.push_back(variable.value);
  }
  return bundle;
}

StageTransport::Payload StageTransport::Pack(const Bundle& bundle, const Batch& batch,
                                             int64_t boundary) const {
  Payload payload;
  for (const auto member : Crossing(boundary, CarriesMemory(batch)))
    payload.push_back(Dense((bundle.*member).value));
  return payload;
}

StageTransport::Payload StageTransport::ExpectGradients(Tape& tape, const Bundle& bundle,
                                                        int64_t boundary) const {
  Payload payload;
  for (const auto member : Differentiated(boundary)) {
    const Tensor& shape = (bundle.*member).value;
    payload.push_back(DenseArray(tape, shape.dtype, shape.rows, shape.columns));
  }
  return payload;
}

void StageTransport::AddGradients(Tape& tape, const Bundle& bundle, int64_t boundary,
                                  const Payload& payload) const {
  auto gradient = payload.begin();
  for (const auto member : Differentiated(boundary))
    tape.AddGradient((bundle.*member).slot, *gradient++);
}

StageTransport::Payload StageTransport::PackGradients(Tape& tape, const Bundle& bundle,
                                                      int64_t boundary) const {
  Payload payload;
  for (const auto member : Differentiated(boundary)) {
    const auto& [shape, slot] = bundle.*member;
    const Array& gradient = tape.GradientOf(slot);
    payload.push_back(gradient ? Dense(gradient)
                               : DenseArray(tape, shape.dtype, shape.rows, shape.columns));
    if (!gradient) device_.Zero(payload.back());
  }
  return payload;
}

void StageTransport::Exchange(Communicator& pipeline, int peer, const Payload& out,
                              const Payload& in) const {
  const std::vector<Tensor> sent = PiecesOf(out, spare_.At(0));
  const std::vector<Tensor> received = PiecesOf(in, spare_.At(1));
  for (size_t i = 0; i < std::max(sent.size(), received.size()); ++i)
    pipeline.Exchange(i < sent.size() ? sent[i] : Tensor{},
                      i < received.size() ? received[i] : Tensor{}, peer);
  pipeline.Join();
}

}  // namespace halfstep
