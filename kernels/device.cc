#include "kernels/device.h"

#include <array>

#include "common/text.h"

namespace halfstep {

Array Device::Allocate(DType dtype, int64_t rows, int64_t columns) {
  Array array{Tensor::Dense(nullptr, dtype, rows, columns)};
  if (!status_.ok()) return array;
  StatusOr<std::shared_ptr<std::byte>> block = pool_.Take(array.bytes());
  if (block.ok()) {
    array.memory = *std::move(block);
    array.data = array.memory.get();
  } else {
    status_ =
        Annotate(block.status(), fmt::format("cannot allocate {} beside the {} in use",
                                             FormatBytes(static_cast<double>(array.bytes())),
                                             FormatBytes(static_cast<double>(pool_.held_bytes()))));
  }
  return array;
}

Array Device::AllocatePadded(DType dtype, int64_t rows, int64_t columns) {
  Array array = Allocate(dtype, rows, RoundUp(columns, 8));
  array.columns = columns;
  return array;
}

void Device::Reset() {
  status_ = OkStatus();
  pool_.Trim();
}

void Device::Zero(const Tensor& tensor) {
  HS_CHECK(tensor.dense());
  if (status_.ok()) backend_->Zero(tensor.data, tensor.bytes());
}

void Device::Upload(std::span<const std::byte> from, const Tensor& to) {
  HS_CHECK(to.dense() && to.bytes() == std::ssize(from));
  NoteActivity();
  if (status_.ok()) backend_->Upload(from, to.data);
}

Status Device::Download(const Tensor& from, std::span<std::byte> to) {
  HS_CHECK(from.dense() && from.bytes() == std::ssize(to));
  HS_RETURN_IF_ERROR(status_);
  NoteActivity();
  return backend_->Download(from.data, to);
}

Status Device::Synchronize() {
  // A download is the one way to wait.
  const Array word = Allocate(DType::kI32, 1, 1);
  Zero(word);
  std::array<std::byte, 4> bytes{};
  return Download(word, bytes);
}

}  // namespace halfstep
