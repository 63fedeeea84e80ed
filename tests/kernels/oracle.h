// The kernels' mathematics from their definitions, in double precision. Derivatives are taken
// numerically or from the full Jacobian, so they share no shortcut with the kernels.
#pragma once

#include <functional>
#include <span>

#include "kernels/kernels.h"
#include "tests/support/matrix.h"

namespace halfstep::testing::oracle {

Matrix Transposed(const Matrix& matrix);
Matrix Product(const Matrix& a, const Matrix& b);
// `addend` may be empty, or a single row.
Matrix Sum(const Matrix& matrix, const Matrix& addend);
Matrix ColumnSums(const Matrix& matrix);

double Activate(kernels::Nonlinearity function, double x);
double Slope(kernels::Nonlinearity function, double x);

// Each row with mean 0 and variance 1; `statistics` gets the mean and one over the deviation.
// Unless it `centers`, the mean is taken to be 0.
Matrix Standardized(const Matrix& in, double epsilon, bool centers, Matrix& statistics);
// The gradient of `in`, given that of Standardized(in).
Matrix StandardizedBackward(const Matrix& in, double epsilon, bool centers, const Matrix& gradient);

Matrix Softmax(const Matrix& scores);

double DropoutFactor(const kernels::Dropout& dropout, uint64_t token_key, int64_t head,
                     int64_t column);

// One head of one sequence.
struct Attended {
  Matrix out;
  Matrix log_sum_exp;
  Matrix query_gradient;
  Matrix key_gradient;
  Matrix value_gradient;
  Matrix score_gradient;  // Of the scaled scores.
};
// `kept` holds dropout's factors, by query and key.
Attended Attend(const Matrix& query, const Matrix& key, const Matrix& value,
                const Matrix& out_gradient, const Matrix& kept, double scale, bool causal);

// One element of torch.optim's update.
struct Element {
  double weight;
  double first;
  double second;
};
Element Update(const kernels::OptimizerUpdate& args, const kernels::Chunk& chunk, double gradient,
               Element element);

}  // namespace halfstep::testing::oracle
