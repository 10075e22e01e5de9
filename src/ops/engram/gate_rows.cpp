// With q and k the normed hidden state and key, and w the product of the gammas, the score is
// d = sum(w q k) / sqrt(H), and the gate is sigmoid(sign(d) sqrt(max(|d|, min_score))).
#include <cmath>

#include "ops/engram/gate.h"
#include "rows/formula.h"

namespace seamops::engram {
namespace {

using rows::Pair;

// The gate at a score, and its slope.
SEAMOPS_FORMULA Pair<float> gate_at(float score, float min_score) {
  const float size = fabsf(score);
  const float root = sqrtf(size < min_score ? min_score : size);
  const float odds = expf(-root);
  const float upper = 1 / (1 + odds);
  const float lower = odds * upper;  // 1 - upper, with no cancellation
  if (score == 0) return {0.5F, 0};
  return {score < 0 ? lower : upper, size < min_score ? 0 : upper * lower / (2 * root)};
}

template <class Row>
SEAMOPS_FORMULA bool is_open(const GateInputs& plan, const Row& row) {
  return row.index() < plan.shape.rows &&
         (!plan.mask || plan.mask.keeps(plan.shape.groups.divide(row.index()).quotient));
}

// An expression for gamma + offset.
template <class Row>
SEAMOPS_FORMULA auto load_gamma(Row& row, const rows::Weights& gamma, float offset) {
  return [offset, loaded = row.load(gamma)](auto at) {
    return loaded(at, [&](const auto& weights) { return weights + offset; });
  };
}

// An expression for w.
template <class Row>
SEAMOPS_FORMULA auto load_product(const GateInputs& plan, Row& row) {
  return [for_query = load_gamma(row, plan.query_gamma, plan.gamma_offset),
          for_key = load_gamma(row, plan.key_gamma, plan.gamma_offset)](auto at) {
    return for_query(at) * for_key(at);
  };
}

SEAMOPS_FORMULA float inverse_rms(const GateInputs& plan, float squares) {
  return rows::inverse_root(squares * plan.reciprocal_width + plan.eps);
}

// The sums of w h k and of k^2. They come first, since a thread then needs k no more.
template <class Row, class Expression, class Product>
SEAMOPS_FORMULA Pair<float> sums_with_key(Row& row, const Expression& h, const Expression& k,
                                          const Product& w) {
  return row.sum(
      [&](auto at) { return Pair<typename Row::Vector>{h(at) * k(at) * w(at), k(at) * k(at)}; });
}

// a * factor + b
template <class Vector>
SEAMOPS_FORMULA Vector scaled_sum(const Vector& a, float factor, const Vector& b) {
  return rows::each([&]<class F>(F x, F y) { return rows::multiply_add(x, splat<F>(factor), y); },
                    a, b);
}

}  // namespace

template <class Row>
SEAMOPS_FORMULA void GatePlan::operator()(Row& row) const {
  const auto h = row.load(hidden);
  const auto k = row.load(key);
  const auto v = row.load(value);
  const bool open = is_open(*this, row);
  const auto [product, of_key] = sums_with_key(row, h, k, load_product(*this, row));
  const float of_hidden = row.sum([&](auto at) { return h(at) * h(at); });
  const float p = product * inverse_rms(*this, of_hidden) * inverse_rms(*this, of_key);
  const float gate = gate_at(p * score_scale, min_score).first;
  row.keep(out, [&](auto at) {
    if (!open) return adds_hidden ? h(at) : typename Row::Vector{};
    return adds_hidden ? scaled_sum(v(at), gate, h(at)) : v(at) * gate;
  });
}

// With p = sum(w q k) and c its gradient, q has the gradient c w k, and the norm takes q c p / H
// from that. The key's is alike.
template <class Row>
SEAMOPS_FORMULA void GateBackwardPlan::operator()(Row& row) const {
  using Vector = Row::Vector;
  const auto h = row.load(hidden);
  const auto k = row.load(key);
  const auto v = row.load(value);
  const auto g = row.load(grad);
  const bool open = is_open(*this, row);
  const auto w = row.remember_for_group(load_product(*this, row));
  const auto [product, of_key] = sums_with_key(row, h, k, w);
  const auto [of_hidden, of_gate] =
      row.sum([&](auto at) { return Pair<Vector>{h(at) * h(at), g(at) * v(at)}; });
  const float h_factor = inverse_rms(*this, of_hidden);
  const float k_factor = inverse_rms(*this, of_key);
  const float p = product * h_factor * k_factor;
  const Pair<float> gate = gate_at(p * score_scale, min_score);
  const float c = of_gate * gate.second * score_scale;
  const float along = -c * p * reciprocal_width;
  if (gates != nullptr && open && row.is_first_of_row()) gates[row.index()] = gate.first;

  const auto write_hidden = row.writer(grad_hidden);
  const auto write_key = row.writer(grad_key);
  const auto write_value = row.writer(grad_value);
  row.for_each([&](auto at) {
    if (grad_value) write_value(at, open ? g(at) * gate.first : Vector{});
    if (!open) {
      write_hidden(at, adds_hidden ? g(at) : Vector{});
      write_key(at, Vector{});
      return;
    }
    const float both = c * h_factor * k_factor;
    const Vector from_k = k(at) * both;
    row.add_to_columns(0, at, from_k * h(at));
    const Vector own = scaled_sum(h(at), along * h_factor * h_factor, from_k * w(at));
    write_hidden(at, adds_hidden ? own + g(at) : own);
    write_key(at, scaled_sum(k(at), along * k_factor * k_factor, h(at) * both * w(at)));
  });
}

template <class Row>
SEAMOPS_FORMULA void ValueGradientPlan::operator()(Row& row) const {
  using Vector = Row::Vector;
  const int64_t first = row.index() * branches;
  const bool open = row.index() < shape.rows && mask.keeps(row.index());
  row.keep(grad_value, [&](auto at) {
    Vector total{};
    if (!open) return total;
    for (int64_t branch = 0; branch < branches; ++branch) {
      // As weights, since a formula can load those from any address.
      const rows::Weights term{grad[first + branch].data, {0, grad.element_stride()}, grad.dtype};
      const float gate = gates[first + branch];
      total = row.load(term)(at, [&](const Vector& g) { return scaled_sum(g, gate, total); });
    }
    return total;
  });
}

}  // namespace seamops::engram

SEAMOPS_ROW_KERNELS(seamops::engram::GatePlan);
SEAMOPS_ROW_KERNELS(seamops::engram::GateBackwardPlan);
SEAMOPS_ROW_KERNELS(seamops::engram::ValueGradientPlan);
