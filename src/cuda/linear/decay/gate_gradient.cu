// The gradients of log_gate and slope.
//
// The loss depends on each pair of a key j and a later query i through one term,
//   scale * (q_i · k_j) * (d_out_i · v_j) * exp(the log-decays of j + 1 to i),
// and a token's gradient is the sum of the terms whose pairs span it. Summing q · dq - k · dk along
// the whole sequence gives the same, but its rounding errors grow with the length until they drown
// the result. So a block sums the pairs inside one piece, and takes all others from two states.
#include "core/checks.h"
#include "cuda/general/products.cuh"
#include "cuda/linear/kernels.h"
#include "cuda/linear/units.cuh"
#include "cuda/runtime/element_types.cuh"

namespace attnkit::gpu::linear {
namespace {

using general::kThreads;
using general::kTileRows;
using general::Matrix;
using general::Place;
using general::Scores;
using general::warp_row;

constexpr int kWarps = kThreads / kWarpSize;
constexpr int kTokensPerThread = kLongestGatePiece / kThreads;

/// States in the dtype of q.
struct NarrowStates {
  Matrix values;           ///< no columns if absent
  float* units = nullptr;  ///< in fp16, one for each state and head
};

struct GateParams {
  Pieces pieces;
  Gates gates;
  Matrix q, k, v, d_out;
  States entering, leaving;
  NarrowStates narrow_entering, narrow_leaving;
  Rows d_log_gate;
  float* piece_slopes;  ///< each piece's share of d_slope
  float scale;
};

template <class Element>
class GateGradient {
 public:
  struct Shared {
    general::Chunk<Element> left, right;
    /// The log-decay from the piece's start through each token.
    double levels[kLongestGatePiece];
    /// For each token, the terms that have it as their key, less those that have it as their query.
    /// Each warp has its own, so that additions have a fixed order.
    float changes[kWarps][kLongestGatePiece];
    BlockScan<double, kThreads> scans[4];
  };

  ATTNKIT_DEVICE GateGradient(const GateParams& params, const Piece& piece, Shared& shared)
      : params_(params), piece_(piece), shared_(shared), length_(piece.tokens.size()) {}

  ATTNKIT_DEVICE void run() {
    sum_levels();
    for (int tile = 0; tile < length_; tile += kTileRows) {
      for (int keys = 0; keys <= tile; keys += kTileRows) add_pairs(tile, keys);
      add_pairs_with_state(tile, Axis::kQueries);
      add_pairs_with_state(tile, Axis::kKeys);
    }
    add_pairs_of_both_states();
    write();
  }

 private:
  /// A token of the piece.
  ATTNKIT_DEVICE Place place_of(int token) const {
    return Place::of(piece_.sequence, Axis::kQueries, piece_.tokens.begin + token, piece_.head);
  }

  ATTNKIT_DEVICE void sum_levels() {
    double own[kTokensPerThread], sum = 0.0;
#pragma unroll
    for (int i = 0; i < kTokensPerThread; ++i) {
      const int token = piece_.tokens.begin + threadIdx.x * kTokensPerThread + i;
      own[i] = sum += params_.gates.log_decay(piece_.sequence, piece_.head, token);
    }
    const auto [before, total] = shared_.scans[0].exclusive(sum);
    total_level_ = total;
#pragma unroll
    for (int i = 0; i < kTokensPerThread; ++i) {
      shared_.levels[threadIdx.x * kTokensPerThread + i] = before + own[i];
      for (auto& changes : shared_.changes) changes[threadIdx.x * kTokensPerThread + i] = 0.0F;
    }
    __syncthreads();
  }

  /// a · bᵀ, where each lane names row `lane_row()` of both.
  ATTNKIT_DEVICE Scores product(const Matrix& a, Place of_a, const Matrix& b, Place of_b) {
    Scores result{};
#pragma unroll 1
    for (int first = 0; first < a.columns; first += general::Chunk<Element>::kColumns) {
      __syncthreads();
      shared_.left.template load<false>(a, a.row(of_a), first);
      shared_.right.template load<false>(b, b.row(of_b), first);
      cp_async_commit();
      cp_async_wait<0>();
      __syncthreads();
      general::add_scores(result, shared_.left, shared_.right);
    }
    return result;
  }

  ATTNKIT_DEVICE void add_pairs(int queries, int keys) {
    const Place query = place_of(queries + general::lane_row()),
                key = place_of(keys + general::lane_row());
    Scores terms = product(params_.q, query, params_.k, key);
    Scores values = product(params_.d_out, query, params_.v, key);

    const int first_query = queries + warp_row() + thread_row(), first_key = keys + thread_column();
    PerRow by_query{};
    terms.for_each([&](float& term, int half, int column) {
      const int i = first_query + 8 * half, j = first_key + column;
      const auto log_decay = static_cast<float>(shared_.levels[i] - shared_.levels[j]);
      term = i > j ? term * values.at(half, column) * params_.scale * expf(log_decay) : 0.0F;
      by_query.of[half] += term;
      spans_ += term * static_cast<float>(i - j);
    });
    add_changes(first_query, {-by_query.of[0], -by_query.of[1]});
    terms.for_each([&](float term, int half, int column) {
      if (half == 1) return;
      term += terms.at(1, column);
#pragma unroll
      for (int distance = kLanesPerRow; distance < kWarpSize; distance *= 2) {
        term += __shfl_xor_sync(kAllLanes, term, distance);
      }
      if (thread_row() == 0) own_changes()[first_key + column] += term;
    });
    __syncwarp();
  }

  /// A tile's queries with all earlier pieces' keys, or its keys with all later pieces' queries.
  ATTNKIT_DEVICE void add_pairs_with_state(int tile, Axis axis) {
    const bool of_queries = axis == Axis::kQueries;
    const auto& [state, units] = of_queries ? params_.narrow_entering : params_.narrow_leaving;
    const Matrix& rows = of_queries ? params_.q : params_.k;
    if (state.columns == 0) return;
    const int first_token = tile + warp_row() + thread_row();
    const char* own[2] = {rows.row(place_of(first_token)), rows.row(place_of(first_token + 8))};

    PerRow terms{};
#pragma unroll 1
    for (int first = 0; first < rows.columns; first += kTileRows) {
      const int row = first + general::lane_row();
      Scores read =
          product(of_queries ? params_.d_out : params_.v, place_of(tile + general::lane_row()),
                  state, row < rows.columns ? Place{piece_.slot, piece_.head, row} : Place{});
      read.for_each([&](float value, int half, int offset) {
        const int column = first + thread_column() + offset;
        if (own[half] == nullptr || column >= rows.columns) return;
        terms.of[half] +=
            value * static_cast<float>(reinterpret_cast<const Element*>(own[half])[column]);
      });
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = first_token + 8 * half;
      const double level = shared_.levels[token];
      float& term = terms.of[half];
      if constexpr (std::is_same_v<Element, __half>) term *= units[blockIdx.x];
      term *= of_queries ? params_.scale * expf(level) : expf(total_level_ - level);
      spans_ += term * static_cast<float>(of_queries ? token + 1 : length_ - 1 - token);
      if (of_queries) entering_ += term, term = -term;
    }
    add_changes(first_token, terms);
  }

  ATTNKIT_DEVICE void add_pairs_of_both_states() {
    if (params_.entering.data == nullptr || params_.leaving.data == nullptr) return;
    const int columns = params_.v.columns;
    float sum = 0.0F;
    for (int at = threadIdx.x; at < params_.q.columns * columns; at += kThreads) {
      sum += *params_.entering.at(piece_.slot, piece_.head, at / columns, at % columns) *
             *params_.leaving.at(piece_.slot, piece_.head, at / columns, at % columns);
    }
    sum *= expf(total_level_);
    entering_ += sum;
    spans_ += sum * static_cast<float>(length_);
  }

  ATTNKIT_DEVICE float* own_changes() const { return shared_.changes[threadIdx.x / kWarpSize]; }

  /// `by` holds each lane's share for its two tokens.
  ATTNKIT_DEVICE void add_changes(int first_token, PerRow by) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float change = sum_over<kLanesPerRow>(by.of[half]);
      if (thread_column() == 0) own_changes()[first_token + 8 * half] += change;
    }
    __syncwarp();
  }

  ATTNKIT_DEVICE void write() {
    const double spans = shared_.scans[1].exclusive(spans_).total;
    if (threadIdx.x == 0) params_.piece_slopes[blockIdx.x] = -spans;
    if (params_.d_log_gate.data == nullptr) return;

    double own[kTokensPerThread], sum = 0.0;
#pragma unroll
    for (int i = 0; i < kTokensPerThread; ++i) {
      own[i] = sum;
      for (const auto& changes : shared_.changes)
        sum += changes[threadIdx.x * kTokensPerThread + i];
    }
    const double entering = shared_.scans[2].exclusive(entering_).total;
    const double before = entering + shared_.scans[3].exclusive(sum).before;
#pragma unroll
    for (int i = 0; i < kTokensPerThread; ++i) {
      const int token = piece_.tokens.begin + threadIdx.x * kTokensPerThread + i;
      if (token >= piece_.tokens.end) break;
      write_real(params_.d_log_gate.data, params_.gates.log_gate_dtype,
                 params_.d_log_gate.offset(piece_.sequence, Axis::kQueries, token, piece_.head),
                 static_cast<float>(before + own[i]));
    }
  }

  const GateParams& params_;
  const Piece& piece_;
  Shared& shared_;
  int length_;
  double total_level_ = 0.0;
  // This thread's share of the terms that span the first token, and of all terms times their spans.
  double entering_ = 0.0;
  float spans_ = 0.0F;
};

template <class Element>
__global__ void __launch_bounds__(kThreads, 3)
    gate_kernel(const __grid_constant__ GateParams params) {
  __shared__ typename GateGradient<Element>::Shared shared;
  const Piece piece = params.pieces[blockIdx.x];
  if (piece.tokens.size() > 0) return GateGradient<Element>(params, piece, shared).run();
  if (threadIdx.x == 0) params.piece_slopes[blockIdx.x] = 0.0F;
}

/// A block takes one head of one state, and a warp one row at a time.
__global__ void __launch_bounds__(kThreads, 8)
    to_half_kernel(const States from, const NarrowStates to, int heads, int rows) {
  __shared__ float warps_largest[kWarps];
  const int slot = blockIdx.x / heads, head = blockIdx.x % heads, warp = threadIdx.x / kWarpSize;
  const auto for_each_value = [&](auto visit) {
    for (int row = warp; row < rows; row += kWarps) {
      for (int column = lane_index(); column < to.values.columns; column += kWarpSize) {
        visit(*from.at(slot, head, row, column), row, column);
      }
    }
  };

  float largest = 0.0F;
  for_each_value([&](float value, int, int) { largest = fmaxf(largest, fabsf(value)); });
  largest = max_over<kWarpSize>(largest);
  if (lane_index() == 0) warps_largest[warp] = largest;
  __syncthreads();
  for (const float other : warps_largest) largest = fmaxf(largest, other);

  const Unit unit = Unit::for_half(largest);
  if (threadIdx.x == 0) to.units[blockIdx.x] = unit.size;
  for_each_value([&](float value, int row, int column) {
    reinterpret_cast<__half*>(to.values.row({slot, head, row}))[column] = value * unit.inverse;
  });
}

NarrowStates narrowed(const OptionalTensor& states, DType dtype, Queue& queue) {
  if (!states) return {};
  if (states->dtype == dtype && has_aligned_rows(*states)) return {Matrix::of(*states)};
  const TensorView copy = queue.scratch_like(*states, dtype);
  if (dtype != DType::kFloat16) {
    copy_or_sum(copy, *states, queue);
    return {Matrix::of(copy)};
  }
  const std::int64_t count = copy.shape[0] * copy.shape[1];
  const NarrowStates narrow{Matrix::of(copy), queue.scratch<float>(count)};
  queue.launch(to_half_kernel, {count, kThreads}, States::of(states), narrow,
               static_cast<int>(copy.shape[1]), static_cast<int>(copy.shape[2]));
  return narrow;
}

}  // namespace

void compute_gate_gradients(const LinearProblem& problem, const LinearBackwardArrays& arrays,
                            const Pieces& pieces, const OptionalTensor& entering,
                            const OptionalTensor& leaving, Queue& queue) {
  const AttentionProblem& of = problem.attention;
  const TensorView piece_slopes =
      TensorView::contiguous(queue.scratch<float>(pieces.count()), DType::kFloat32,
                             {pieces.slots.count, pieces.heads}, queue.device());
  const GateParams params{.pieces = pieces,
                          .gates = Gates::of(problem),
                          .q = Matrix::of(of.q),
                          .k = Matrix::of(of.k),
                          .v = Matrix::of(of.v),
                          .d_out = Matrix::of(arrays.d_out),
                          .entering = States::of(entering),
                          .leaving = States::of(leaving),
                          .narrow_entering = narrowed(entering, of.q.dtype, queue),
                          .narrow_leaving = narrowed(leaving, of.q.dtype, queue),
                          .d_log_gate = Rows::of(arrays.d_log_gate),
                          .piece_slopes = static_cast<float*>(piece_slopes.data),
                          .scale = static_cast<float>(of.scale)};
  with_element(of.q.dtype, [&]<class Element>(Element) {
    queue.launch(gate_kernel<Element>, {pieces.count(), kThreads}, params);
  });
  if (arrays.d_slope) copy_or_sum(with_rank(*arrays.d_slope, 2), piece_slopes, queue);
}

}  // namespace attnkit::gpu::linear
