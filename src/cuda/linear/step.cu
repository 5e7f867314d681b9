// A few tokens for each sequence. A block keeps 64 columns of one head's state in its registers,
// so that it reads them once, and nothing else is large.
#include "cuda/linear/kernels.h"
#include "cuda/linear/retention.cuh"
#include "cuda/linear/step_state.cuh"
#include "cuda/runtime/element_types.cuh"

namespace attnkit::gpu::linear {
namespace {

struct StepParams {
  StepInputs in;
  Pool pool;
  float scale;
  bool is_delta, gates_channels, normalizes;
  TokenValues out;
};

template <class Stored, int kRows, Vectors kVectors>
class Step {
 public:
  using State = StepState<Stored, kRows, kVectors>;
  using Token = StepToken<kRows>;
  static constexpr int kThreads = State::kThreads, kAtOnce = kRows <= 256 ? 4 : 2;
  static constexpr int kBlocks = kRows <= 256 ? min_of(512 / kRows, 5) : 1;
  using Tokens = FetchedTokens<kRows, kThreads, kAtOnce>;
  /// A number for each column from each part of the rows.
  using Parts = float[State::kParts][kStepColumns + kSide];

  struct alignas(16) Shared {
    Token tokens[kAtOnce];
    Retention kept[2][kRows];  ///< for a token, and for the last one, which some still update by
    float2 readers[kRows];     ///< k and q, decayed
    float4 sums[kRows / kWarpSize];  ///< of q q, k k and q k, and of the rows that clear
    Parts recalled, read;            ///< k · S and q · S
  };

  ATTNKIT_DEVICE Step(const StepParams& params, Shared& shared)
      : params_(params), in_(params.in), shared_(shared) {}

  ATTNKIT_DEVICE void run() {
    const Slots& slots = in_.slots;
    const FetchedSlot<kThreads> fetched(slots, place_.sequence.index);
    const Tokens first(in_, place_, 0, shared_.tokens);  // ahead of the state in the queue
    const std::int64_t slot = fetched.value();
    state_.fetch(slot, slots.has(slot));
    first.finish();
    __syncthreads();
    prepare_rows(0);  // before the loop, which starts by waiting for the state
    if (__syncthreads_or(!slots.has(slot))) [[unlikely]] {
#pragma unroll 1
      for (int token = 0; token < in_.tokens; ++token) {
        write_out(slot == Slots::kPadding ? 0.0F : NAN, token);
      }
      return;
    }
    state_.unpack();

#pragma unroll 1
    for (int token = 0;;) {
      const float out = take(inputs_of(token), shared_.kept[token % 2]);
      const bool is_last = token + 1 == in_.tokens;
      const std::int64_t next = slots.are_for_tokens ? inputs_of(token).slot
                                : is_last            ? slot
                                                     : Slots::kPadding;
      if (next != Slots::kPadding) state_.save(next);
      write_out(out, token);
      if (is_last) return;
      if (++token % kAtOnce == 0) [[unlikely]] {
        __syncthreads();
        Tokens(in_, place_, token, shared_.tokens).finish();
        __syncthreads();
      }
      prepare_rows(token);
      __syncthreads();
    }
  }

 private:
  ATTNKIT_DEVICE const Token& inputs_of(unsigned token) const {
    return shared_.tokens[token % kAtOnce];
  }

  ATTNKIT_DEVICE void prepare_rows(int number) const {
    const Token& token = inputs_of(number);
#pragma unroll
    for (int first = 0; first < kRows; first += kThreads) {
      const int row = first + static_cast<int>(threadIdx.x), warp = row / kWarpSize;
      if (kRows % kThreads != 0 && warp >= kRows / kWarpSize) break;
      const float q = token.q[row], k = token.k[row];
      const Retention own = shared_.kept[number % 2][row] = Retention::of(UpdateRule::log_decay(
          token.gate[params_.gates_channels ? row : 0], token.slope[0], row < params_.pool.dim));
      shared_.readers[row] = {k * own.factor(), q * own.factor()};
      const float4 sums{sum_over<kWarpSize>(q * q), sum_over<kWarpSize>(k * k),
                        sum_over<kWarpSize>(q * k),
                        __any_sync(kAllLanes, own.clears()) ? 1.0F : 0.0F};
      if (lane_index() == 0) shared_.sums[warp] = sums;
    }
  }

  /// Updates the state, and returns what `write_out` wants.
  ATTNKIT_DEVICE float take(const Token& token, const Retention (&kept)[kRows]) {
    float q_q = 0.0F, k_k = 0.0F, q_k = 0.0F, clears = 0.0F;
#pragma unroll
    for (const float4 sums : shared_.sums) {
      q_q += sums.x, k_k += sums.y, q_k += sums.z, clears += sums.w;
    }
    if (clears > 0.0F) [[unlikely]] {
      state_.for_each([&](float& value, int row, int) { value = kept[row].unless_cleared(value); });
    }
    read_state();
    __syncthreads();

    const float of_q = params_.normalizes ? inverse_norm(q_q) : 1.0F,
                of_k = params_.normalizes ? inverse_norm(k_k) : 1.0F;
    const int first = State::own_column(), for_out = State::part() % kSide;
    float written[kSide], own = 0.0F;
#pragma unroll
    for (int j = 0; j < kSide; ++j) written[j] = token.v[first + j];
    if (params_.is_delta) {
#pragma unroll
      for (int j = 0; j < kSide; ++j) {
        written[j] = of_k * token.beta[0] * (written[j] - of_k * sum(shared_.recalled, first + j));
      }
    }
    state_.for_each([&](float& value, int row, int j) {
      value = kept[row].update(value, token.k[row] * written[j]);
    });
    // The output needs no second look at the state: it is q · S + (q · k) u.
#pragma unroll
    for (int j = 0; j < kSide; ++j) own = j == for_out ? written[j] : own;
    return params_.scale * of_q * fmaf(q_k, own, sum(shared_.read, first + for_out));
  }

  ATTNKIT_DEVICE void read_state() {
    float recalled[kSide] = {}, read[kSide] = {};
    state_.for_each([&](float value, int row, int j) {
      recalled[j] = fmaf(shared_.readers[row].x, value, recalled[j]);
      read[j] = fmaf(shared_.readers[row].y, value, read[j]);
    });
    const int part = State::part(), first = State::own_column();
#pragma unroll
    for (int j = 0; j < kSide; ++j) {
      shared_.recalled[part][first + j] = recalled[j];
      shared_.read[part][first + j] = read[j];
    }
  }

  ATTNKIT_DEVICE static float sum(const Parts& parts, int column) {
    float total = parts[0][column];
#pragma unroll
    for (int part = 1; part < State::kParts; ++part) total += parts[part][column];
    return total;
  }

  /// Of the threads that share four columns, the first four write one each.
  ATTNKIT_DEVICE void write_out(float value, int token) const {
    const int column = place_.first_column + State::own_column() + State::part();
    if (State::part() < kSide && column < params_.pool.v_dim) {
      params_.out.write(value, place_.sequence, token, place_.head, column);
    }
  }

  const StepParams& params_;
  const StepInputs& in_;
  Shared& shared_;
  StepPlace place_ = StepPlace::of_this_block(in_);
  State state_{params_.pool, place_};
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kBlocks)
    step_kernel(const __grid_constant__ StepParams params) {
  __shared__ typename Kernel::Shared shared;
  Kernel(params, shared).run();
}

template <class Kernel>
void launch_step(const StepParams& params, std::int64_t blocks, Queue& queue) {
  queue.launch(step_kernel<Kernel>, {blocks, Kernel::kThreads}, params);
}

}  // namespace

void step(const LinearStepProblem& problem, const TensorView& out, Queue& queue) {
  const AttentionProblem& of = problem.attention;
  const StepParams params{.in = StepInputs::of(problem, queue),
                          .pool = Pool::of(*problem.state),
                          .scale = static_cast<float>(of.scale),
                          .is_delta = problem.beta.has_value(),
                          .gates_channels = problem.gates_channels(),
                          .normalizes = problem.normalize_qk,
                          .out = TokenValues::of(out)};
  const std::int64_t blocks = std::int64_t{of.batch()} * params.in.heads * params.in.column_blocks;
  using enum Vectors;
  with_element(problem.state->dtype, [&]<class Stored>(Stored) {
    if (of.qk_dim() > 256 || params.pool.vectors == kNone) {
      return launch_step<Step<Stored, kMaxGpuDim, kNone>>(params, blocks, queue);
    }
    with_constant<kOfRows, kOfColumns>(params.pool.vectors, [&](auto vectors) {
      with_constant<64, 128, 256>(round_up(of.qk_dim(), 64), [&](auto rows) {
        launch_step<Step<Stored, rows(), vectors()>>(params, blocks, queue);
      });
    });
  });
}

}  // namespace attnkit::gpu::linear
