// Chooses and launches attention's kernels. A head is padded with zeros to the next of a few
// widths, since every width is compiled for every type and card.

#include <algorithm>

#include "kernels/cuda/flash_backward.cuh"
#include "kernels/cuda/flash_forward.cuh"

namespace halfstep::cuda {
namespace {

template <Pass kPass, DType kType, int kWidth>
using CompiledTiling = Tiling<kPass, kType, kWidth, kCompilesForTuring>;

// Whether the card that is being compiled for has tensor cores for this type, or needs none.
constexpr bool CanCompile(DType type) { return !kCompilesForTuring || type != DType::kBF16; }

// How many blocks must fit in a multiprocessor's registers. Told only the size of a block, ptxas
// spills registers to fit one more.
constexpr int MinBlocks(Pass pass, DType type, int width) {
  if (kCompilesForTuring || type == DType::kF32) return 1;
  if (pass == Pass::kForward) return width <= 64 ? 4 : 1;
  if (width > 32) return 1;
  return pass == Pass::kQueryGradient ? 4 : 2;
}

template <DType kType, int kWidth>
__global__ void __launch_bounds__(kTileThreads, MinBlocks(Pass::kForward, kType, kWidth))
    FlashForward(const __grid_constant__ kernels::Attention args) {
  if constexpr (CanCompile(kType)) Forward<CompiledTiling<Pass::kForward, kType, kWidth>>(args);
}

template <DType kType, int kWidth>
__global__ void __launch_bounds__(kTileThreads, MinBlocks(Pass::kQueryGradient, kType, kWidth))
    FlashQueryGradient(const __grid_constant__ AttentionGradients gradients) {
  if constexpr (CanCompile(kType))
    QueryGradient<CompiledTiling<Pass::kQueryGradient, kType, kWidth>>(gradients);
}

template <DType kType, int kWidth>
__global__ void __launch_bounds__(kTileThreads, MinBlocks(Pass::kKeyGradients, kType, kWidth))
    FlashKeyGradients(const __grid_constant__ AttentionGradients gradients) {
  if constexpr (CanCompile(kType))
    KeyGradients<CompiledTiling<Pass::kKeyGradients, kType, kWidth>>(gradients);
}

// A kernel, with what its launch needs on one kind of card.
template <typename Arguments>
struct FlashKernel {
  void (*function)(Arguments);
  int own_rows;
  size_t shared_bytes;

  void Launch(const kernels::Attention& shape, Side own, const Arguments& arguments,
              Stream& stream) const {
    stream.Launch(function, {BlocksFor(shape, own, own_rows), kTileThreads, shared_bytes},
                  arguments);
  }
};

struct Variant {
  DType tile_type;
  int width;
  FlashKernel<kernels::Attention> forward;
  FlashKernel<AttentionGradients> query_gradient;
  FlashKernel<AttentionGradients> key_gradients;

  AttentionPath path() const {
    return tile_type == DType::kF32 ? AttentionPath::kFloatTiles : AttentionPath::kTensorCores;
  }
};

template <DType kType, int kWidth, bool kTuring>
constexpr Variant VariantOf() {
  using ForForward = Tiling<Pass::kForward, kType, kWidth, kTuring>;
  using ForQueries = Tiling<Pass::kQueryGradient, kType, kWidth, kTuring>;
  using ForKeys = Tiling<Pass::kKeyGradients, kType, kWidth, kTuring>;
  return {
      kType,
      kWidth,
      {&FlashForward<kType, kWidth>, ForForward::kOwnRows, sizeof(ForwardTiles<ForForward>)},
      {&FlashQueryGradient<kType, kWidth>, ForQueries::kOwnRows,
       sizeof(QueryGradientTiles<ForQueries>)},
      {&FlashKeyGradients<kType, kWidth>, ForKeys::kOwnRows, sizeof(KeyGradientTiles<ForKeys>)}};
}

// The narrowest variant with tiles of this type that holds a head, or null.
template <bool kTuring, int... kWidths>
const Variant* FindAmong(DType tile_type, int64_t head_size) {
  static const Variant kVariants[] = {VariantOf<DType::kF16, kWidths, kTuring>()...,
                                      VariantOf<DType::kBF16, kWidths, kTuring>()...,
                                      VariantOf<DType::kF32, kWidths, kTuring>()...};
  for (const Variant& variant : kVariants) {
    if (variant.tile_type == tile_type && variant.width >= head_size) return &variant;
  }
  return nullptr;
}

template <bool kTuring>
const Variant* FindOn(const kernels::Attention& args, std::initializer_list<Tensor> tensors) {
  const DType dtype = args.query.dtype;
  const bool whole_packs =
      args.head_size() % kPack == 0 && std::ranges::all_of(tensors, [](const Tensor& tensor) {
        return reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 && tensor.stride % kPack == 0;
      });
  const bool on_tensor_cores = whole_packs && (dtype == DType::kF16 || !kTuring);
  return FindAmong<kTuring, 32, 64, 96, 128, kMaxFlashHeadSize>(
      on_tensor_cores ? dtype : DType::kF32, args.head_size());
}

const Variant* FindVariant(const kernels::Attention& args, std::initializer_list<Tensor> tensors,
                           const Stream& stream) {
  return stream.capability() < 80 ? FindOn<true>(args, tensors) : FindOn<false>(args, tensors);
}

}  // namespace

AttentionPath Run(const kernels::Attention& args, Stream& stream) {
  const Variant* variant = FindVariant(args, {args.query, args.key, args.value, args.out}, stream);
  if (variant == nullptr) {
    RunPlainly(args, stream);
    return AttentionPath::kPlain;
  }
  variant->forward.Launch(args, Side::kQueries, args, stream);
  return variant->path();
}

AttentionPath Run(const kernels::AttentionBackward& args, Stream& stream) {
  const kernels::Attention& forward = args.forward;
  const AttentionGradients gradients{args, stream.Scratch(forward.query.rows * forward.heads)};
  const Variant* variant =
      FindVariant(forward,
                  {forward.query, forward.key, forward.value, args.out_gradient,
                   args.query_gradient, args.key_gradient, args.value_gradient},
                  stream);
  if (variant == nullptr) {
    RunPlainly(args, gradients.expected, stream);
    return AttentionPath::kPlain;
  }
  variant->query_gradient.Launch(forward, Side::kQueries, gradients, stream);
  variant->key_gradients.Launch(forward, Side::kKeys, gradients, stream);
  return variant->path();
}

}  // namespace halfstep::cuda
