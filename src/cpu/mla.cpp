// Latent attention in its absorbed form: project the queries, attend, project the results.
#include <algorithm>
#include <vector>

#include "core/checks.h"
#include "cpu/arrays.h"
#include "cpu/instruction_set.h"
#include "cpu/operations.h"
#include "cpu/workers.h"

namespace attnkit::cpu {
namespace {

/// Multiplies up to 64 tokens of one head by that head's matrix.
template <class T>
class Projector {
 public:
  /// `from` and `to` are [batch, seq, heads, *], and `weights` is [1, to's dim, heads, from's dim].
  Projector(const TensorView& from, const TensorView& weights, const TensorView& to,
            const TileKernels<T>& kernels)
      : from_(from),
        weights_(weights),
        to_(to),
        kernels_(kernels),
        depth_(static_cast<int>(from.shape[3])),
        width_(static_cast<int>(to.shape[3])),
        inputs_(tiles_for(depth_)),
        matrix_(tiles_for(depth_)),
        outputs_(tiles_for(width_)) {}

  /// Tokens count through the whole batch.
  void run(std::int64_t head, std::int64_t first_token) {
    const std::int64_t length = from_.shape[1], left = from_.shape[0] * length - first_token;
    const auto tokens = static_cast<int>(std::min<std::int64_t>(left, kTileSize));
    const auto token_at = [&](int row) {
      return Index{(first_token + row) / length, (first_token + row) % length, head, 0};
    };
    kernels_.load_columns(rows_at(from_, tokens, depth_, token_at), 1, inputs_.data());
    for (int first = 0; first < width_; first += kTileSize) {
      const int count = std::min(width_ - first, kTileSize);
      const auto weight_at = [&](int row) { return Index{0, first + row, head, 0}; };
      kernels_.load_rows(rows_at(weights_, count, depth_, weight_at), 1, matrix_.data());
      kernels_.attention.dot_keys(matrix_.data(), inputs_.data(), depth_, {{0, count}, tokens},
                                  outputs_[first / kTileSize]);
    }
    kernels_.store_columns(outputs_.data(), for_every_row<T>(1),
                           rows_at(to_, tokens, width_, token_at));
  }

 private:
  const TensorView &from_, &weights_, &to_;
  const TileKernels<T>& kernels_;
  int depth_, width_;
  std::vector<Tile<T>> inputs_, matrix_, outputs_;
};

/// to[b, s, h, i] = sum over j of weights[i, h, j] * from[b, s, h, j]
template <class T>
void project(const TensorView& from, const TensorView& weights, const TensorView& to,
             const Context& context) {
  const TensorView matrices = with_rank(weights, 4);
  const std::int64_t heads = from.shape[2];
  const std::int64_t tasks = heads * ceil_div(from.shape[0] * from.shape[1], kTileSize);
  const Workers workers(context, static_cast<double>(from.elements()) * to.shape[3]);
  auto team = workers.make_team<Projector<T>>(tasks, from, matrices, to, chosen_kernels<T>());
  workers.for_each(tasks, [&](int worker, std::int64_t task) {
    team[worker].run(task % heads, task / heads * kTileSize);
  });
}

TensorView with_width(TensorView array, std::int64_t width) {
  array.shape[3] = width;
  return array;
}

TensorView transposed(TensorView weights) {
  std::swap(weights.shape[0], weights.shape[2]);
  std::swap(weights.strides[0], weights.strides[2]);
  return weights;
}

}  // namespace

template <class T>
void absorb_and_attend(const MlaProblem& problem, const ForwardArrays& arrays,
                       const Context& context) {
  const AttentionProblem& given = problem.attention;
  const int rank = problem.rank(), width = rank + problem.rope_dim();
  const TemporaryArray queries(with_width(given.q, width), kDTypeOf<T>);
  const TemporaryArray keys(with_width(given.k, width), kDTypeOf<T>);
  const TemporaryArray mixed_latents(with_width(given.q, rank), kDTypeOf<T>);

  AttentionProblem absorbed = given;
  absorbed.q = queries.view();
  absorbed.k = keys.view();
  absorbed.v = with_width(keys.view(), rank);
  project<T>(given.q, problem.w_up_k, with_width(queries.view(), rank), context);
  copy(given.k, absorbed.v, context);
  if (problem.q_rope) {
    copy(*problem.q_rope, slice(queries.view(), 3, rank, width), context);
    copy(*problem.k_rope, slice(keys.view(), 3, rank, width), context);
  }
  // No sequence writes the tokens outside them all, and the projection reads every token.
  if (given.packing) fill(mixed_latents.view(), 0, context);
  forward<T>(absorbed, {mixed_latents.view(), arrays.lse}, context);
  project<T>(mixed_latents.view(), transposed(problem.w_up_v), arrays.out, context);
}

ATTNKIT_INSTANTIATE(absorb_and_attend)

}  // namespace attnkit::cpu
