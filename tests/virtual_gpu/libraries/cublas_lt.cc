// Stands in for cuBLASLt. Quoted titles are from NVIDIA's cuBLAS documentation. Where the real
// library is free to be awkward, this one is: it wants a workspace, takes all the alignment that it
// is promised, sums in low precision if it may, rounds before it adds a bias, loads its kernels at
// first use, offers algorithms that then refuse, and has no algorithm for some products.

#include <cublasLt.h>

#include <bit>
#include <cstring>
#include <set>

#include "common/float16.h"
#include "tests/virtual_gpu/machine/machine.h"
#include "tests/virtual_gpu/machine/violation.h"

namespace halfstep::virtual_gpu {
namespace {

struct Layout {
  cudaDataType type;
  uint64_t rows;
  uint64_t columns;
  uint64_t leading;

  size_t element_bytes() const { return type == CUDA_R_32F ? 4 : 2; }
  bool operator==(const Layout&) const = default;
};

// The defaults are those of "cublasLtMatmulDescAttributes_t".
struct Description {
  cublasComputeType_t compute;
  int32_t transpose_a = CUBLAS_OP_N;
  int32_t transpose_b = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
};

// And these of "cublasLtMatmulPreferenceAttributes_t". An algorithm is the preference that found
// it.
struct Preference {
  uint64_t workspace_bytes = 0;
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
  std::array<uint32_t, 4> alignments = {256, 256, 256, 256};
  bool refuses = false;
};
static_assert(sizeof(Preference) <= sizeof(cublasLtMatmulAlgo_t));

struct Product {
  Description description;
  std::array<Layout, 4> layouts;  // A, B, C and D.

  uint64_t m() const { return layouts[3].rows; }
  uint64_t n() const { return layouts[3].columns; }
  uint64_t k() const {
    return description.transpose_a == CUBLAS_OP_N ? layouts[0].columns : layouts[0].rows;
  }
};

template <typename T>
cublasStatus_t Set(T& field, const void* value, size_t bytes) {
  if (bytes != sizeof(T)) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(static_cast<void*>(&field), value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

Product ProductOf(cublasLtMatmulDesc_t description, std::array<cublasLtMatrixLayout_t, 4> layouts) {
  Product product{*reinterpret_cast<Description*>(description)};
  for (size_t i = 0; i < layouts.size(); ++i)
    product.layouts[i] = *reinterpret_cast<Layout*>(layouts[i]);
  const uint32_t epilogue = product.description.epilogue;
  Require(epilogue == CUBLASLT_EPILOGUE_DEFAULT || epilogue == CUBLASLT_EPILOGUE_BIAS,
          "this epilogue is not modelled");
  return product;
}

// "cublasLtMatmul": the shapes, and its table of types for CUBLAS_COMPUTE_32F.
cublasStatus_t Validate(const Product& product, int capability) {
  const auto& [a, b, c, d] = product.layouts;
  const auto is = [](const Layout& layout, int32_t transpose, uint64_t rows, uint64_t columns) {
    if (transpose != CUBLAS_OP_N) std::swap(rows, columns);
    return layout.rows == rows && layout.columns == columns && layout.leading >= rows;
  };
  if (!is(a, product.description.transpose_a, product.m(), product.k()) ||
      !is(b, product.description.transpose_b, product.k(), product.n()) ||
      !is(c, CUBLAS_OP_N, product.m(), product.n()) ||
      !is(d, CUBLAS_OP_N, product.m(), product.n())) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  const bool types =
      a.type == b.type && c.type == d.type && (d.type == a.type || d.type == CUDA_R_32F);
  const bool tf32 = product.description.compute == CUBLAS_COMPUTE_32F_FAST_TF32;
  return types && (!tf32 || a.type == CUDA_R_32F) && (a.type != CUDA_R_16BF || capability >= 80)
             ? CUBLAS_STATUS_SUCCESS
             : CUBLAS_STATUS_NOT_SUPPORTED;
}

float Rounded(cudaDataType type, float value) {
  if (type == CUDA_R_16F) return FloatFromF16(F16FromFloat(value));
  return type == CUDA_R_16BF ? FloatFromBF16(BF16FromFloat(value)) : value;
}

// Dense and column-major, after the transposition if there is one.
std::vector<float> Fetch(Memory& memory, const Operation& operation, const void* address,
                         const Layout& layout, bool transposed = false) {
  std::vector<float> values(layout.rows * layout.columns);
  const size_t size = layout.element_bytes();
  for (uint64_t column = 0; column < layout.columns; ++column) {
    const std::byte* bytes =
        memory.Read(static_cast<const char*>(address) + column * layout.leading * size,
                    layout.rows * size, operation);
    for (uint64_t row = 0; row < layout.rows; ++row) {
      uint32_t bits = 0;
      std::memcpy(&bits, bytes + row * size, size);
      if (layout.type == CUDA_R_16BF) bits <<= 16;
      values[transposed ? row * layout.columns + column : column * layout.rows + row] =
          layout.type == CUDA_R_16F ? FloatFromF16(bits) : std::bit_cast<float>(bits);
    }
  }
  return values;
}

struct Call {
  Product product;
  Preference algorithm;
  float alpha;
  float beta;
  std::array<const void*, 4> matrices;
  void* workspace;
};

void Multiply(const Call& call, Memory& memory, const Operation& operation) {
  const auto& [description, layouts] = call.product;
  const uint64_t m = call.product.m();
  const uint64_t k = call.product.k();
  const Layout& d = layouts[3];
  if (call.algorithm.workspace_bytes > 0)
    memory.Write(static_cast<char*>(call.workspace) + call.algorithm.workspace_bytes - 2, 2,
                 operation);
  // Other blocks are reading A and B while D is written.
  Operation reader = operation;
  reader.actor.block = 1;
  std::vector<float> a =
      Fetch(memory, reader, call.matrices[0], layouts[0], description.transpose_a != CUBLAS_OP_N);
  std::vector<float> b =
      Fetch(memory, reader, call.matrices[1], layouts[1], description.transpose_b != CUBLAS_OP_N);
  for (std::vector<float>* input : {&a, &b}) {
    if (description.compute != CUBLAS_COMPUTE_32F_FAST_TF32) break;
    for (float& value : *input)
      value = std::bit_cast<float>((std::bit_cast<uint32_t>(value) + 0x1000) & 0xffffe000);
  }
  // As in BLAS, a beta of 0 does not read C. "cublasLtMatmul": the bias has D's type and rows.
  const std::vector<float> c = call.beta == 0
                                   ? std::vector<float>(m * d.columns)
                                   : Fetch(memory, operation, call.matrices[2], layouts[2]);
  const std::vector<float> bias = description.epilogue == CUBLASLT_EPILOGUE_BIAS
                                      ? Fetch(memory, reader, description.bias, {d.type, m, 1, m})
                                      : std::vector<float>(m);
  // "cublasLtReductionScheme_t": all but one scheme keep partial sums in the output's type.
  const bool coarse = (call.algorithm.reductions & ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) != 0;
  for (uint64_t column = 0; column < d.columns; ++column) {
    std::vector<float> sums(m);
    for (uint64_t i = 0; i < k; ++i) {
      for (uint64_t row = 0; row < m; ++row) sums[row] += a[i * m + row] * b[column * k + i];
      for (uint64_t row = 0; coarse && i % 16 == 15 && row < m; ++row)
        sums[row] = Rounded(d.type, sums[row]);
    }
    const size_t size = d.element_bytes();
    std::byte* out =
        memory.Write(static_cast<const char*>(call.matrices[3]) + column * d.leading * size,
                     m * size, operation);
    for (uint64_t row = 0; row < m; ++row) {
      // The real library has a pass of its own for the bias, which reads D back.
      const float value =
          Rounded(d.type, call.alpha * sums[row] + call.beta * c[column * m + row]) + bias[row];
      const uint16_t narrow = d.type == CUDA_R_16F ? F16FromFloat(value) : BF16FromFloat(value);
      std::memcpy(out + row * size, size == 4 ? static_cast<const void*>(&value) : &narrow, size);
    }
  }
}

void CheckContract(const Call& call, size_t workspace_bytes) {
  const auto aligned = [](const void* address, uint64_t bytes) {
    return reinterpret_cast<uintptr_t>(address) % bytes == 0;
  };
  // "cublasLtMatmulPreferenceAttributes_t": the heuristic assumes the alignment that it is told.
  for (size_t i = 0; i < call.matrices.size(); ++i) {
    Require(aligned(call.matrices[i], call.algorithm.alignments[i]),
            "a matrix is less aligned than cuBLASLt's heuristic was told");
  }
  // "cublasLtMatmul", for the rest.
  Require(aligned(call.workspace, 256) && workspace_bytes >= call.algorithm.workspace_bytes,
          "cuBLASLt's workspace is misaligned or too small");
  Require(
      call.matrices[2] != call.matrices[3] || call.product.layouts[2] == call.product.layouts[3],
      "C is D, but their layouts differ");
}

// Loads the kernel for this kind of product, unless that has been done. False if memory is short.
bool LoadKernel(Machine& machine, const Product& product) {
  constexpr size_t kKernelBytes = 16 << 10;
  static std::set<std::array<int64_t, 6>> loaded;  // Under the machine's lock.
  const auto& [description, layouts] = product;
  const std::array<int64_t, 6> kind = {Machine::current_device(), layouts[0].type,
                                       layouts[3].type,           description.transpose_a,
                                       description.transpose_b,   description.epilogue};
  if (!loaded.contains(kind) &&
      machine.AllocateForLibrary("cublaslt", Machine::current_device(), kKernelBytes))
    loaded.insert(kind);
  return loaded.contains(kind);
}

template <typename Handle, typename T>
cublasStatus_t Create(Handle* handle, T value) {
  *handle = reinterpret_cast<Handle>(new T(value));
  return CUBLAS_STATUS_SUCCESS;
}

template <typename T, typename Handle>
cublasStatus_t Destroy(Handle handle) {
  delete reinterpret_cast<T*>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

// A handle is the device that was current when it was made.
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return Create(handle, Machine::current_device());
}
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return Destroy<int>(handle); }

const char* cublasLtGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_INVALID_VALUE ? "an invalid value"
                                               : "the operation failed or is not supported";
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
  Require(type == CUDA_R_32F || type == CUDA_R_16F || type == CUDA_R_16BF,
          "this type of matrix is not modelled");
  return Create(layout, Layout{type, rows, columns, static_cast<uint64_t>(leading)});
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return Destroy<Layout>(layout);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* description,
                                        cublasComputeType_t compute, cudaDataType_t scale) {
  Require((compute == CUBLAS_COMPUTE_32F || compute == CUBLAS_COMPUTE_32F_FAST_TF32) &&
              scale == CUDA_R_32F,
          "this compute or scale type is not modelled");
  return Create(description, Description{compute});
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t description) {
  return Destroy<Description>(description);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
  Description& description = *reinterpret_cast<Description*>(handle);
  if (attribute == CUBLASLT_MATMUL_DESC_TRANSA) return Set(description.transpose_a, value, bytes);
  if (attribute == CUBLASLT_MATMUL_DESC_TRANSB) return Set(description.transpose_b, value, bytes);
  if (attribute == CUBLASLT_MATMUL_DESC_EPILOGUE) return Set(description.epilogue, value, bytes);
  Require(attribute == CUBLASLT_MATMUL_DESC_BIAS_POINTER,
          "this attribute of a product is not modelled");
  return Set(description.bias, value, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return Create(preference, Preference{});
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return Destroy<Preference>(preference);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t bytes) {
  Preference& preference = *reinterpret_cast<Preference*>(handle);
  if (attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
    return Set(preference.workspace_bytes, value, bytes);
  if (attribute == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
    return Set(preference.reductions, value, bytes);
  const int matrix = attribute - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
  Require(matrix >= 0 && matrix < 4, "this preference is not modelled");
  return Set(preference.alignments[matrix], value, bytes);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/,
                                              cublasLtMatmulDesc_t description,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* found) {
  const Product product = ProductOf(description, {a, b, c, d});
  const Machine::Access machine;
  const cublasStatus_t status =
      wanted < 1 ? CUBLAS_STATUS_INVALID_VALUE : Validate(product, machine->settings.capability);
  if (status != CUBLAS_STATUS_SUCCESS) return status;
  // The manual promises no particular error for a kernel that cannot be loaded.
  if (!LoadKernel(*machine, product)) return CUBLAS_STATUS_NOT_SUPPORTED;
  // "cublasLtMatmulAlgoGetHeuristic" may succeed and find none.
  const bool none = product.description.epilogue == CUBLASLT_EPILOGUE_BIAS && product.n() <= 3;
  *found = none ? 0 : std::min(wanted, 2);
  for (int i = 0; i < *found; ++i) {
    Preference algorithm = *reinterpret_cast<Preference*>(preference);
    algorithm.refuses = i == 0 && product.n() % 7 == 0;
    results[i] = {.workspaceSize = algorithm.workspace_bytes};
    std::memcpy(&results[i].algo, &algorithm, sizeof(Preference));
  }
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t description,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  const Machine::Access machine;
  if (machine->sticky_error != cudaSuccess) return CUBLAS_STATUS_EXECUTION_FAILED;
  Require(algorithm != nullptr, "a product without an algorithm is not modelled");
  // "cublasLtCreate": a handle is tied to its device.
  Require(*reinterpret_cast<int*>(handle) == machine->FindCurrent(stream).device,
          "a cuBLASLt handle is used on another GPU");
  Call call{ProductOf(description, {a_layout, b_layout, c_layout, d_layout}),
            {},
            *static_cast<const float*>(alpha),
            *static_cast<const float*>(beta),
            {a, b, c, d},
            workspace};
  std::memcpy(static_cast<void*>(&call.algorithm), algorithm, sizeof(Preference));
  if (const cublasStatus_t status = Validate(call.product, machine->settings.capability);
      status != CUBLAS_STATUS_SUCCESS)
    return status;
  if (call.algorithm.refuses) return CUBLAS_STATUS_NOT_SUPPORTED;
  CheckContract(call, workspace_bytes);
  machine->Launch(stream, "cublasLtMatmul",
                  [call, &memory = machine->memory](const Operation& operation) {
                    Multiply(call, memory, operation);
                    return true;
                  });
  return CUBLAS_STATUS_SUCCESS;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace halfstep::virtual_gpu
