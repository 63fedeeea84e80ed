#include "worker/engine/train/reduce_check.h"

#include <cmath>
#include <vector>

#include "worker/engine/train/findings.h"

namespace halfstep {

void ReduceCheck::SumPlainly(Communicator& communicator) {
  device_.Run(kernels::Axpby{.x = store_.gradients(), .out = plain_});
  communicator.AllReduce(plain_);
  communicator.Join();
}

StatusOr<std::optional<worker::v1::Fault>> ReduceCheck::Compare(int64_t terms, DType type,
                                                                double term_scale,
                                                                double loss_scale) {
  const int64_t rows = store_.statistics_rows();
  const Array measured = device_.Allocate(DType::kF32, 2 * rows, 2);
  store_.Measure(plain_, 1 / loss_scale, measured.Rows({0, rows}));
  device_.Run(kernels::Axpby{.x = plain_, .beta = -1, .y = store_.gradients(), .out = plain_});
  store_.Measure(plain_, 1 / loss_scale, measured.Rows({rows, 2 * rows}));
  std::vector<float> statistics(measured.elements());
  HS_RETURN_IF_ERROR(device_.Download(measured, std::as_writable_bytes(std::span(statistics))));

  // A few roundings for each term, and what is too small for the type.
  const double rounding = type == DType::kBF16 ? 0x1p-7 : type == DType::kF16 ? 0x1p-10 : 0x1p-20;
  const double quantum = (type == DType::kF16   ? 0x1p-24
                          : type == DType::kI64 ? kernels::kFixedPointUnit
                                                : 0) /
                         term_scale;
  for (int64_t row = 0; row < rows;) {
    const Parameter& parameter = store_.OwnerOfRow(row);
    double squares = 0;
    double difference = 0;
    for (; row < rows && &store_.OwnerOfRow(row) == &parameter; ++row) {
      squares += statistics[2 * row];
      difference += statistics[2 * (rows + row)];
    }
    const double allowed = static_cast<double>(terms) * (rounding * std::sqrt(squares) +
                                                         quantum * std::sqrt(parameter.elements()));
    if (std::sqrt(difference) <= allowed) continue;
    worker::v1::Fault fault = MakeFault(v1::CAUSE_REDUCE_MISMATCH, parameter.name, NAN);
    fault.set_detail(fmt::format("{:.1e} from the plain one, whose norm is {:.1e}",
                                 std::sqrt(difference), std::sqrt(squares)));
    return fault;
  }
  return std::nullopt;
}

}  // namespace halfstep
