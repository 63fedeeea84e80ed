// cuBLAS is column-major, and a row-major matrix is its own transpose to it. So out = a b is asked
// for as out' = b' a': our `b` is its A, our `a` its B, and the bias runs down its columns.

#include "kernels/cuda/matmul.h"

#include <cublasLt.h>
#include <fmt/core.h>

#include <span>
#include <vector>

namespace halfstep::cuda {
namespace {

constexpr size_t kWorkspaceBytes = 32 << 20;  // What NVIDIA recommends for Hopper.
constexpr size_t kMaxPlans = 4096;
constexpr int kMaxAlgorithms = 4;  // For one product, in case the best refuses it.

cudaDataType_t TypeOf(const Tensor& tensor) {
  if (tensor.dtype == DType::kF16) return CUDA_R_16F;
  return tensor.dtype == DType::kBF16 ? CUDA_R_16BF : CUDA_R_32F;
}

// The largest power of two, up to the 256 that cuBLASLt assumes, that divides the rows' addresses.
uint32_t AlignmentOf(const Tensor& tensor) {
  const uint64_t bits =
      reinterpret_cast<uintptr_t>(tensor.data) | (tensor.stride * SizeOf(tensor.dtype)) | 256;
  return static_cast<uint32_t>(bits & -bits);
}

// Without an addend, C is `out` itself and beta is 0.
const Tensor& AddendOf(const kernels::Matmul& args) { return args.addend ? args.addend : args.out; }

bool IsRefusal(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_ARCH_MISMATCH;
}

// cuBLASLt loads a kernel at its first use. Without the memory for that, it may give any error.
bool Check(cublasStatus_t status, const char* call, Stream& stream) {
  if (status == CUBLAS_STATUS_SUCCESS) return true;
  const char* text = cublasLtGetStatusString(status);
  if (status == CUBLAS_STATUS_ALLOC_FAILED || stream.ShortOfMemory()) {
    stream.Fail(cudaErrorMemoryAllocation,
                fmt::format("the GPU is out of memory inside cuBLASLt ({}: {})", call, text));
  } else {
    stream.Fail(cudaErrorUnknown, fmt::format("{}: {}", call, text));
  }
  return false;
}

}  // namespace

struct Multiplier::Plan {
  Plan() = default;
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;
  ~Plan() {
    if (operation != nullptr) cublasLtMatmulDescDestroy(operation);
    for (cublasLtMatrixLayout_t layout : layouts) {
      if (layout != nullptr) cublasLtMatrixLayoutDestroy(layout);
    }
    if (preference != nullptr) cublasLtMatmulPreferenceDestroy(preference);
  }

  template <typename Value>
  cublasStatus_t Describe(cublasLtMatmulDescAttributes_t attribute, Value value) {
    return cublasLtMatmulDescSetAttribute(operation, attribute, static_cast<const void*>(&value),
                                          sizeof(Value));
  }
  template <typename Value>
  cublasStatus_t Prefer(cublasLtMatmulPreferenceAttributes_t attribute, Value value) {
    return cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof(Value));
  }

  cublasLtMatmulDesc_t operation = nullptr;
  std::array<cublasLtMatrixLayout_t, 4> layouts{};  // A, B, C and D.
  cublasLtMatmulPreference_t preference = nullptr;
  std::vector<cublasLtMatmulAlgo_t> algorithms;  // The best first.
};

Multiplier::Multiplier(Stream& stream) : stream_(stream) {
  if (stream.ok() && Check(cublasLtCreate(&handle_), "cublasLtCreate", stream)) {
    stream.Check(cudaMalloc(&workspace_, kWorkspaceBytes), "cudaMalloc");
  }
}

Multiplier::~Multiplier() {
  plans_.clear();
  if (workspace_ != nullptr) cudaFree(workspace_);
  if (handle_ != nullptr) cublasLtDestroy(handle_);
}

std::unique_ptr<Multiplier::Plan> Multiplier::MakePlan(const kernels::Matmul& args) {
  const auto check = [&](cublasStatus_t status) {
    return Check(status, "describing a product to cuBLASLt", stream_);
  };
  auto plan = std::make_unique<Plan>();
  const bool tf32 = tf32_ && args.a.dtype == DType::kF32;
  if (!check(cublasLtMatmulDescCreate(&plan->operation,
                                      tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
                                      CUDA_R_32F)) ||
      !check(cublasLtMatmulPreferenceCreate(&plan->preference))) {
    return nullptr;
  }
  check(plan->Describe<int32_t>(CUBLASLT_MATMUL_DESC_TRANSA,
                                args.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N));
  check(plan->Describe<int32_t>(CUBLASLT_MATMUL_DESC_TRANSB,
                                args.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N));
  if (args.bias) {
    check(plan->Describe<uint32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS));
    check(plan->Describe<const void*>(CUBLASLT_MATMUL_DESC_BIAS_POINTER, args.bias.data));
  }
  const std::array<Tensor, 4> operands = {args.b, args.a, AddendOf(args), args.out};
  constexpr std::array kAlignments = {
      CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
      CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES};
  for (size_t i = 0; i < operands.size(); ++i) {
    const Tensor& operand = operands[i];
    check(cublasLtMatrixLayoutCreate(&plan->layouts[i], TypeOf(operand), operand.columns,
                                     operand.rows, operand.stride));
    // The bias has no preference of its own, and is read as C and D are.
    check(plan->Prefer<uint32_t>(
        kAlignments[i], std::min(AlignmentOf(operand), i >= 2 ? AlignmentOf(args.bias) : 256)));
  }
  check(plan->Prefer<uint64_t>(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes));
  // The other ways to add up a split product round the partial sums to the output's type.
  check(plan->Prefer<uint32_t>(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                               CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
  if (!stream_.ok()) return nullptr;

  std::array<cublasLtMatmulHeuristicResult_t, kMaxAlgorithms> results{};
  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      handle_, plan->operation, plan->layouts[0], plan->layouts[1], plan->layouts[2],
      plan->layouts[3], plan->preference, kMaxAlgorithms, results.data(), &found);
  if (IsRefusal(status) || !Check(status, "cublasLtMatmulAlgoGetHeuristic", stream_))
    return nullptr;
  for (const cublasLtMatmulHeuristicResult_t& result : std::span(results).first(found)) {
    if (result.state == CUBLAS_STATUS_SUCCESS) plan->algorithms.push_back(result.algo);
  }
  return plan;
}

Multiplier::Key Multiplier::KeyOf(const kernels::Matmul& args) const {
  const Tensor& addend = AddendOf(args);
  return {args.a.rows,
          args.a.columns,
          args.out.columns,
          args.transpose_a,
          args.transpose_b,
          tf32_,
          static_cast<int64_t>(args.a.dtype),
          static_cast<int64_t>(args.out.dtype),
          args.a.stride,
          args.b.stride,
          addend.stride,
          args.out.stride,
          AlignmentOf(args.a),
          AlignmentOf(args.b),
          AlignmentOf(addend),
          AlignmentOf(args.out),
          args.bias ? AlignmentOf(args.bias) : 0};
}

bool Multiplier::Execute(Plan& plan, const kernels::Matmul& args) {
  if (args.bias &&
      !Check(plan.Describe<const void*>(CUBLASLT_MATMUL_DESC_BIAS_POINTER, args.bias.data),
             "setting a bias", stream_))
    return false;
  const float alpha = 1;  // Floats, as the scale type says.
  const float beta = args.addend ? 1 : 0;
  for (; !plan.algorithms.empty(); plan.algorithms.erase(plan.algorithms.begin())) {
    const cublasStatus_t status = cublasLtMatmul(
        handle_, plan.operation, &alpha, args.b.data, plan.layouts[0], args.a.data, plan.layouts[1],
        &beta, AddendOf(args).data, plan.layouts[2], args.out.data, plan.layouts[3],
        plan.algorithms.data(), workspace_, kWorkspaceBytes, stream_.handle());
    // The next algorithm gives other bits, which a passing lack of memory must not lead to.
    if (!IsRefusal(status) || stream_.ShortOfMemory())
      return Check(status, "cublasLtMatmul", stream_);
  }
  return false;
}

bool Multiplier::TryRun(const kernels::Matmul& args) {
  if (!stream_.ok()) return true;
  if (plans_.size() >= kMaxPlans) plans_.clear();
  const Key key = KeyOf(args);
  std::unique_ptr<Plan>& plan = plans_[key];
  if (plan == nullptr) plan = MakePlan(args);
  if (plan != nullptr && Execute(*plan, args)) return true;
  plans_.erase(key);
  if (stream_.ok() && stream_.ShortOfMemory())
    Check(CUBLAS_STATUS_NOT_SUPPORTED, "finding an algorithm", stream_);
  return !stream_.ok();
}

}  // namespace halfstep::cuda
