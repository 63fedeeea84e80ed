#include "tests/kernels/oracle.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace halfstep::testing::oracle {
namespace {

double LogSumExp(const Matrix& scores, int64_t row) {
  const auto values = std::span(scores.values).subspan(row * scores.columns, scores.columns);
  const double largest = std::ranges::max(values);
  double total = 0;
  for (const double value : values) total += std::exp(value - largest);
  return largest + std::log(total);
}

Matrix Times(const Matrix& a, const Matrix& b) {
  return {a.rows, a.columns, [&](int64_t r, int64_t c) { return a(r, c) * b(r, c); }};
}

}  // namespace

Matrix Transposed(const Matrix& matrix) {
  return {matrix.columns, matrix.rows, [&](int64_t r, int64_t c) { return matrix(c, r); }};
}

Matrix Product(const Matrix& a, const Matrix& b) {
  Matrix product(a.rows, b.columns);
  for (int64_t r = 0; r < a.rows; ++r) {
    for (int64_t k = 0; k < a.columns; ++k) {
      for (int64_t c = 0; c < b.columns; ++c) product(r, c) += a(r, k) * b(k, c);
    }
  }
  return product;
}

Matrix Sum(const Matrix& matrix, const Matrix& addend) {
  return {matrix.rows, matrix.columns,
          [&](int64_t r, int64_t c) { return matrix(r, c) + addend.OrZero(r, c); }};
}

Matrix ColumnSums(const Matrix& matrix) {
  return Product({1, matrix.rows, [](int64_t, int64_t) { return 1; }}, matrix);
}

double Activate(kernels::Nonlinearity function, double x) {
  switch (function) {
    case kernels::Nonlinearity::kGeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case kernels::Nonlinearity::kGeluErf:
      return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case kernels::Nonlinearity::kRelu:
      return x <= 0 ? 0 : x;
    case kernels::Nonlinearity::kSilu:
      return x / (1 + std::exp(-x));
  }
  return NAN;
}

double Slope(kernels::Nonlinearity function, double x) {
  constexpr double kStep = 1e-7;
  return (Activate(function, x + kStep) - Activate(function, x - kStep)) / (2 * kStep);
}

Matrix Standardized(const Matrix& in, double epsilon, bool centers, Matrix& statistics) {
  statistics = {in.rows, 2};
  const auto width = static_cast<double>(in.columns);
  for (int64_t r = 0; r < in.rows; ++r) {
    double variance = 0;
    for (int64_t c = 0; centers && c < in.columns; ++c) statistics(r, 0) += in(r, c) / width;
    for (int64_t c = 0; c < in.columns; ++c)
      variance += std::pow(in(r, c) - statistics(r, 0), 2) / width;
    statistics(r, 1) = 1 / std::sqrt(variance + epsilon);
  }
  return {in.rows, in.columns,
          [&](int64_t r, int64_t c) { return (in(r, c) - statistics(r, 0)) * statistics(r, 1); }};
}

Matrix StandardizedBackward(const Matrix& in, double epsilon, bool centers,
                            const Matrix& gradient) {
  Matrix statistics;
  const Matrix unit = Standardized(in, epsilon, centers, statistics);
  return {in.rows, in.columns, [&](int64_t r, int64_t i) {
            double total = 0;
            for (int64_t j = 0; j < in.columns; ++j) {
              const double jacobian =
                  (i == j ? 1 : 0) -
                  ((centers ? 1 : 0) + unit(r, i) * unit(r, j)) / static_cast<double>(in.columns);
              total += gradient(r, j) * jacobian * statistics(r, 1);
            }
            return total;
          }};
}

Matrix Softmax(const Matrix& scores) {
  const Matrix totals(scores.rows, 1, [&](int64_t r, int64_t) { return LogSumExp(scores, r); });
  return {scores.rows, scores.columns,
          [&](int64_t r, int64_t c) { return std::exp(scores(r, c) - totals(r, 0)); }};
}

double DropoutFactor(const kernels::Dropout& dropout, uint64_t token_key, int64_t head,
                     int64_t column) {
  const bool kept = ColumnBits(dropout.RowKey(token_key, head), column) >= dropout.threshold();
  return kept ? 1 / (1 - double{dropout.probability}) : 0;
}

Attended Attend(const Matrix& query, const Matrix& key, const Matrix& value,
                const Matrix& out_gradient, const Matrix& kept, double scale, bool causal) {
  const Matrix dots = Product(query, Transposed(key));
  const Matrix scores(dots.rows, dots.columns, [&](int64_t q, int64_t k) {
    return causal && k > q ? -INFINITY : scale * dots(q, k);
  });
  const Matrix probabilities = Softmax(scores);
  const Matrix weights = Times(probabilities, kept);
  const Matrix probability_gradient = Times(Product(out_gradient, Transposed(value)), kept);
  const Matrix dot_gradient(dots.rows, dots.columns, [&](int64_t q, int64_t k) {
    double total = 0;
    for (int64_t j = 0; j < dots.columns; ++j) {
      total += probability_gradient(q, j) * probabilities(q, j) *
               ((j == k ? 1 : 0) - probabilities(q, k));
    }
    return scale * total;
  });
  return {.out = Product(weights, value),
          .log_sum_exp = {scores.rows, 1, [&](int64_t q, int64_t) { return LogSumExp(scores, q); }},
          .query_gradient = Product(dot_gradient, key),
          .key_gradient = Product(Transposed(dot_gradient), query),
          .value_gradient = Product(Transposed(weights), out_gradient),
          .score_gradient = {dots.rows, dots.columns,
                             [&](int64_t q, int64_t k) { return dot_gradient(q, k) / scale; }}};
}

Element Update(const kernels::OptimizerUpdate& args, const kernels::Chunk& chunk, double gradient,
               Element element) {
  const double rate = args.learning_rate * chunk.rate_factor;
  const double decay = chunk.weight_decay;
  gradient *= args.gradient_scale;
  if (args.rule == kernels::UpdateRule::kAdamW) {
    element.weight *= 1 - rate * decay;
  } else {
    gradient += decay * element.weight;
  }
  if (args.rule == kernels::UpdateRule::kSgd) {
    element.first = args.beta1 * element.first + gradient;
    element.weight -= rate * element.first;
    return element;
  }
  element.first = args.beta1 * element.first + (1 - args.beta1) * gradient;
  element.second = args.beta2 * element.second + (1 - args.beta2) * gradient * gradient;
  const double mean = element.first / (1 - std::pow(args.beta1, args.step));
  const double square = element.second / (1 - std::pow(args.beta2, args.step));
  element.weight -= rate * mean / (std::sqrt(square) + args.epsilon);
  return element;
}

}  // namespace halfstep::testing::oracle
