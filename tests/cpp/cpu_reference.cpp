// Attention and its gradients, straight from the definition, one row at a time in fp64.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/attention/dropout.h"
#include "cpu_trial.h"

namespace attnkit::testing {
namespace {

double dot(const double* a, const double* b, int length) {
  return std::inner_product(a, a + length, b, 0.0);
}

void add_scaled(double* sums, double factor, const double* terms, int length) {
  for (int at = 0; at < length; ++at) sums[at] += factor * terms[at];
}

std::vector<double> values_of(const std::optional<Array>& array) {
  return array ? array->values() : std::vector<double>{};
}

class Reference {
 public:
  explicit Reference(const Trial& trial) : trial_(trial) {
    outcome_["lse"].assign(d_lse_.size(), -INFINITY);
    outcome_["out"].resize(d_out_.size());
    outcome_["dq"].resize(q_.size());
    outcome_["dk"].resize(k_.size());
    outcome_["dv"].resize(v_.size());
    outcome_["d_bias"].resize(bias_.size());
    outcome_["d_sinks"].resize(sinks_.size());
  }

  Outcome compute() {
    for (int sequence = 0; sequence + 1 < std::ssize(trial_.q_offsets); ++sequence) {
      const int q_len = trial_.q_offsets[sequence + 1] - trial_.q_offsets[sequence];
      const int k_len = trial_.k_offsets[sequence + 1] - trial_.k_offsets[sequence];
      for (int head = 0; head < sizes_.heads; ++head) {
        for (int row = 0; row < q_len; ++row) {
          attend({sequence, head, row, 0, row + k_len - q_len}, k_len);
        }
      }
    }
    return outcome_;
  }

 private:
  struct Term {
    std::int64_t key;  ///< among all the rows of k and v
    std::int64_t bias_at;
    double score, cap_slope, kept;
  };

  void attend(Place place, int k_len) {
    const std::int64_t row =
        std::int64_t{trial_.q_offsets[place.sequence] + place.row} * sizes_.heads + place.head;
    std::vector<Term> terms;
    for (; place.key < k_len; ++place.key) {
      if (options_.causal && place.key > place.position) continue;
      if (trial_.sees(place)) terms.push_back(term_of(place, row));
    }
    const double sink = sinks_.empty() ? -INFINITY : sinks_[place.head];
    double max = sink;
    for (const Term& term : terms) max = term.score <= max ? max : term.score;
    if (max == -INFINITY) return;
    double sum = std::exp(sink - max);
    for (const Term& term : terms) sum += std::exp(term.score - max);
    outcome_["lse"][row] = max + std::log(sum);

    const int dim = sizes_.dim, v_dim = sizes_.v_dim;
    double *out = &outcome_["out"][row * v_dim], *dq = &outcome_["dq"][row * dim];
    double *dk = outcome_["dk"].data(), *dv = outcome_["dv"].data();
    const double* d_out = &d_out_[row * v_dim];
    for (const Term& term : terms) {
      add_scaled(out, std::exp(term.score - max) / sum * term.kept, &v_[term.key * v_dim], v_dim);
    }
    const double delta = dot(d_out, out, v_dim) - d_lse_[row];
    if (!sinks_.empty()) outcome_["d_sinks"][place.head] -= std::exp(sink - max) / sum * delta;
    for (const Term& term : terms) {
      const double probability = std::exp(term.score - max) / sum;
      const double d_score =
          probability * (term.kept * dot(d_out, &v_[term.key * v_dim], v_dim) - delta);
      if (!bias_.empty()) outcome_["d_bias"][term.bias_at] += d_score;
      add_scaled(dv + term.key * v_dim, probability * term.kept, d_out, v_dim);
      add_scaled(dq, d_score * term.cap_slope * scale_, &k_[term.key * dim], dim);
      add_scaled(dk + term.key * dim, d_score * term.cap_slope * scale_, &q_[row * dim], dim);
    }
  }

  [[nodiscard]] Term term_of(const Place& place, std::int64_t row) const {
    const auto [sequence, head, token, key, position] = place;
    Term term{std::int64_t{trial_.k_offsets[sequence] + key} * sizes_.kv_heads +
                  head / (sizes_.heads / sizes_.kv_heads),
              0, 0, 1, 1};
    term.score = scale_ * dot(&q_[row * sizes_.dim], &k_[term.key * sizes_.dim], sizes_.dim);
    if (options_.softcap) {
      const double ratio = std::tanh(term.score / *options_.softcap);
      term.score = *options_.softcap * ratio;
      term.cap_slope = 1 - ratio * ratio;
    }
    if (!slopes_.empty()) term.score -= slopes_[head] * std::abs(position - key);
    if (options_.bias) {
      int axis = 0;
      for (const int at : {sequence, head, token, key}) {
        const std::int64_t extent = options_.bias->shape[axis++];
        term.bias_at = term.bias_at * extent + at % extent;
      }
      term.score += bias_[term.bias_at];
    }
    if (options_.dropout_p > 0) {
      const DropoutPatch patch = DropoutStream(options_.seed, sequence, head).patch(token, key);
      const bool dropped = patch.draw(token, key) < dropout_threshold(options_.dropout_p);
      term.kept = dropped ? 0 : 1 / (1 - options_.dropout_p);
    }
    return term;
  }

  const Trial& trial_;
  const Sizes& sizes_ = trial_.sizes;
  const AttentionOptions& options_ = trial_.options;
  double scale_ = options_.scale.value_or(1 / std::sqrt(sizes_.dim));
  std::vector<double> q_ = trial_.q.values(), k_ = trial_.k.values(), v_ = trial_.v.values();
  std::vector<double> d_out_ = trial_.d_out.values(), d_lse_ = trial_.d_lse.values();
  std::vector<double> bias_ = values_of(trial_.bias), slopes_ = values_of(trial_.slopes),
                      sinks_ = values_of(trial_.sinks);
  Outcome outcome_;
};

}  // namespace

Outcome Trial::reference() const { return Reference(*this).compute(); }

}  // namespace attnkit::testing
