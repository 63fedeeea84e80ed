// Attention on tensor cores, for 16-bit types and heads of 32, 64 or 128.
//
// A block keeps 64 rows of one side in shared memory, and streams the other side past them through
// two buffers: one is being copied while the other is multiplied.

#include "kernels/cuda/flash_backward.cuh"
#include "kernels/cuda/flash_forward.cuh"

namespace halfstep::cuda {
namespace {

#if HS_HAS_FLASH
#define HS_FROM_SM_80(...) __VA_ARGS__
#else
#define HS_FROM_SM_80(...) __trap()
#endif

template <DType kType, int kSize>
__global__ void __launch_bounds__(kTileThreads)
    FlashForward(const __grid_constant__ kernels::Attention args) {
  HS_FROM_SM_80(Forward<kType, kSize>(args));
}

// Left to itself, ptxas spills a register of the smallest to fit one more block.
template <DType kType, int kSize>
__global__ void __launch_bounds__(kTileThreads, kSize == 32 ? 4 : 1)
    FlashQueryGradient(const __grid_constant__ AttentionGradients gradients) {
  HS_FROM_SM_80(QueryGradient<kType, kSize>(gradients));
}

template <DType kType, int kSize>
__global__ void __launch_bounds__(kTileThreads)
    FlashKeyGradients(const __grid_constant__ AttentionGradients gradients) {
  HS_FROM_SM_80(KeyGradients<kType, kSize>(gradients));
}

struct Variant {
  DType dtype;
  int head_size;
  void (*forward)(kernels::Attention);
  void (*query_gradient)(AttentionGradients);
  void (*key_gradients)(AttentionGradients);
  size_t forward_bytes;
  size_t backward_bytes;
};

template <DType kType, int kSize>
constexpr Variant VariantOf() {
  return {kType,
          kSize,
          &FlashForward<kType, kSize>,
          &FlashQueryGradient<kType, kSize>,
          &FlashKeyGradients<kType, kSize>,
          sizeof(ForwardTiles<kType, kSize>),
          sizeof(BackwardTiles<kType, kSize>)};
}

const Variant* FindVariant(const kernels::Attention& args, std::initializer_list<Tensor> tensors,
                           const Stream& stream) {
  static const Variant kVariants[] = {
      VariantOf<DType::kF16, 32>(),  VariantOf<DType::kF16, 64>(),  VariantOf<DType::kF16, 128>(),
      VariantOf<DType::kBF16, 32>(), VariantOf<DType::kBF16, 64>(), VariantOf<DType::kBF16, 128>()};
  for (const Tensor& tensor : tensors) {
    if (reinterpret_cast<uintptr_t>(tensor.data) % 16 != 0 || tensor.stride % kPack != 0)
      return nullptr;
  }
  for (const Variant& variant : kVariants) {
    if (stream.capability() >= 80 && variant.dtype == args.query.dtype &&
        variant.head_size == args.head_size())
      return &variant;
  }
  return nullptr;
}

}  // namespace

bool RunFlash(const kernels::Attention& args, Stream& stream) {
  const Variant* variant = FindVariant(args, {args.query, args.key, args.value, args.out}, stream);
  if (variant == nullptr) return false;
  stream.Launch(
      variant->forward,
      {BlocksFor(args, args.query_sequences, kBlockRows), kTileThreads, variant->forward_bytes},
      args);
  return true;
}

bool RunFlash(const kernels::AttentionBackward& args, float* expected, Stream& stream) {
  const kernels::Attention& forward = args.forward;
  const Variant* variant =
      FindVariant(forward,
                  {forward.query, forward.key, forward.value, args.out_gradient,
                   args.query_gradient, args.key_gradient, args.value_gradient},
                  stream);
  if (variant == nullptr) return false;
  const AttentionGradients gradients{args, expected};
  stream.Launch(variant->query_gradient,
                {BlocksFor(forward, forward.query_sequences, kBlockRows), kTileThreads,
                 variant->backward_bytes},
                gradients);
  stream.Launch(variant->key_gradients,
                {BlocksFor(forward, forward.key_sequences, kBlockRows), kTileThreads,
                 variant->backward_bytes},
                gradients);
  return true;
}

}  // namespace halfstep::cuda
