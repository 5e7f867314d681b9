// Brings a step's tokens into shared memory as fp32. It takes several at a time, as each round trip
// queues behind the states of other blocks. Threads share the arrays out in runs of four numbers,
// so that all of them run the same few instructions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/overlap.h"
#include "cuda/linear/slots.cuh"
#include "cuda/linear/token_values.h"
#include "cuda/ptx/instructions.cuh"
#include "cuda/runtime/divisor.h"

namespace attnkit::gpu::linear {

inline constexpr int kStepColumns = 64, kRun = 4;

/// An index without a sign halves the instructions.
ATTNKIT_DEVICE std::int64_t times(unsigned index, std::int64_t stride) { return index * stride; }

/// [entries, tokens, heads, columns], or the first of these axes. Strides are in bytes.
struct StepArray {
  const char *data = nullptr, *end = nullptr;
  std::int64_t entry_stride = 0, token_stride = 0, head_stride = 0, column_stride = 0;
  Divisor group;  ///< how many value heads share one of its heads
  int columns = 0;
  DType dtype = DType::kFloat32;
  std::uint8_t size = 0;
  bool is_copied = true;  ///< no run crosses a multiple of 16 bytes

  static StepArray of(const OptionalTensor& array, int group = 1) {
    if (!array) return {};
    const auto* data = static_cast<const char*>(array->data);
    const int size = size_of(array->dtype);
    const TensorView view = broadcasting(*array);
    const auto stride = [&](int axis) { return axis < view.rank ? view.strides[axis] * size : 0; };
    const std::int64_t entry = stride(0), token = stride(1), head = stride(2), column = stride(3);
    const bool has_vectors =
        column == size && size <= 4 &&
        (reinterpret_cast<std::intptr_t>(data) | entry | token | head) % (kRun * size) == 0;
    return {data,
            reinterpret_cast<const char*>(Bytes::of(view).highest) + 1,
            entry,
            token,
            head,
            column,
            group,
            array->rank == 4 ? static_cast<int>(array->shape[3]) : 1,
            array->dtype,
            static_cast<std::uint8_t>(size),
            has_vectors || column == 0};
  }
};

struct StepInputs {
  enum Name : std::uint8_t { kQ, kK, kGate, kV, kBeta, kSlope, kTokenSlot, kNames };

  Slots slots;
  int tokens;
  Divisor heads, column_blocks;
  StepArray arrays[kNames];

  static StepInputs of(const LinearStepProblem& problem, Queue& queue) {
    const AttentionProblem& of = problem.attention;
    return {Slots::of(problem, queue),
            of.q_len(),
            problem.v_heads(),
            ceil_div(of.v_dim(), kStepColumns),
            {StepArray::of(of.q, problem.group()), StepArray::of(of.k, problem.group()),
             StepArray::of(problem.log_gate), StepArray::of(of.v), StepArray::of(problem.beta),
             problem.slope ? StepArray::of(with_rank(*problem.slope, 3)) : StepArray{},
             StepArray::of(problem.token_slots)}};
  }
};

/// Which columns of which state a block has.
struct StepPlace {
  Sequence sequence;
  int head, first_column;

  ATTNKIT_DEVICE static StepPlace of_this_block(const StepInputs& in) {
    const int block = static_cast<int>(blockIdx.x), head = block / in.column_blocks;
    return {
        {head / in.heads, 0, in.tokens}, head % in.heads, block % in.column_blocks * kStepColumns};
  }
};

/// In the order of `StepInputs::Name`, with zeros for what does not exist.
template <int kRows>
struct alignas(16) StepToken {
  float q[kRows], k[kRows], gate[kRows], v[kStepColumns], beta[kRun], slope[kRun];
  std::int64_t slot;
};

/// One run of some tokens. The 16 bytes around it are copied to its place, and converted there.
template <int kRows>
class TokenRun {
 public:
  using Token = StepToken<kRows>;
  static constexpr int kRuns = sizeof(Token) / sizeof(float4);

  ATTNKIT_DEVICE TokenRun(const StepInputs& in, const StepPlace& place, int first_token,
                          unsigned number)
      : number_(number) {
    const int past_rows = static_cast<int>(kRun * number) - StepInputs::kV * kRows;
    const unsigned name = past_rows < 0
                              ? kRun * number / kRows
                              : StepInputs::kV + max_of(past_rows - kStepColumns + kRun, 0) / kRun;
    const unsigned column = past_rows < 0            ? kRun * number % kRows
                            : name == StepInputs::kV ? place.first_column + past_rows
                                                     : 0;
    array_ = in.arrays[name];
    count_ = min_of(array_.columns - static_cast<int>(column), kRun);
    start_ = array_.data + times(place.sequence.index, array_.entry_stride) +
             times(first_token, array_.token_stride) +
             times(place.head / array_.group, array_.head_stride) +
             times(column, array_.column_stride);
  }

  ATTNKIT_DEVICE void copy_async(Token* tokens, int count) const {
    if (!array_.is_copied) [[unlikely]] {
      return gather(tokens, count);
    }
    if (count_ <= 0) return;
    for_each_token(tokens, count, [&](float4& place, const char* run) {
      const char* aligned = run - misalignment(run);
      if (aligned + sizeof(place) <= array_.end) [[likely]] {
        return cp_async<16, true>(&place, aligned, sizeof(place));
      }
#pragma unroll 1
      for (int at = 0; aligned + at < array_.end; ++at) {
        reinterpret_cast<char*>(&place)[at] = aligned[at];
      }
    });
  }

  ATTNKIT_DEVICE void convert(Token* tokens, int count) const {
    if (!array_.is_copied) return;
    for_each_token(tokens, count, [&](float4& place, const char* run) {
      cp_async_wait<0>();  // outside the loop, ptxas would move it ahead of the caller's loads
      place = converted(reinterpret_cast<const char*>(&place) + misalignment(run));
    });
  }

 private:
  ATTNKIT_DEVICE static int misalignment(const char* address) {
    return static_cast<int>(reinterpret_cast<std::uintptr_t>(address) % sizeof(float4));
  }

  template <class Visit>
  ATTNKIT_DEVICE void for_each_token(Token* tokens, int count, Visit visit) const {
    const char* run = start_;
#pragma unroll 1
    for (int at = 0; at < count; ++at, run += array_.token_stride) {
      visit(reinterpret_cast<float4*>(tokens + at)[number_], run);
    }
  }

  ATTNKIT_DEVICE void gather(Token* tokens, int count) const {
    for_each_token(tokens, count, [&](float4& place, const char* run) {
      const Line line{run, array_.column_stride, array_.size, max_of(count_, 0)};
      const Fetched numbers[] = {line.fetch(0), line.fetch(1), line.fetch(2), line.fetch(3)};
      const auto at = [&](int i) { return numbers[i].as(array_.dtype); };
      place = {at(0), at(1), at(2), at(3)};
    });
  }

  template <class Number>
  ATTNKIT_DEVICE float4 floats(const char* run) const {
    const auto at = [&](int i) {
      const char* number = run + (i < count_ ? i * static_cast<int>(array_.column_stride) : 0);
      const auto value = static_cast<float>(*reinterpret_cast<const Number*>(number));
      return i < count_ ? value : 0.0F;
    };
    return {at(0), at(1), at(2), at(3)};
  }

  ATTNKIT_DEVICE float4 converted(const char* run) const {
    if (array_.dtype == DType::kBFloat16) return floats<__nv_bfloat16>(run);
    if (array_.dtype == DType::kFloat32) return floats<float>(run);
    if (array_.dtype == DType::kFloat16) return floats<__half>(run);
    if (array_.dtype == DType::kFloat64) return floats<double>(run);
    return bits_as<float4>(longlong2{read_index(run, array_.dtype, 0), 0});
  }

  StepArray array_;
  const char* start_;
  unsigned number_;
  int count_;
};

/// Starts to fetch up to `kCount` tokens, which `finish` completes for this thread.
template <int kRows, int kThreads, int kCount>
class FetchedTokens {
 public:
  using Run = TokenRun<kRows>;

  ATTNKIT_DEVICE FetchedTokens(const StepInputs& in, const StepPlace& place, int first,
                               StepToken<kRows>* tokens)
      : in_(in), place_(place), tokens_(tokens), first_(first) {
    for_each_run([&](const Run& run, int count) { run.copy_async(tokens_, count); });
    cp_async_commit();
  }

  ATTNKIT_DEVICE void finish() const {
    for_each_run([&](const Run& run, int count) { run.convert(tokens_, count); });
  }

 private:
  template <class Visit>
  ATTNKIT_DEVICE void for_each_run(Visit visit) const {
#pragma unroll
    for (int first = 0; first < Run::kRuns; first += kThreads) {
      const unsigned number = first + thread_;
      const Run run(in_, place_, first_, min_of<unsigned>(number, Run::kRuns - 1));
      if (number < Run::kRuns) visit(run, min_of(in_.tokens - first_, kCount));
    }
  }

  const StepInputs& in_;
  const StepPlace& place_;
  StepToken<kRows>* tokens_;
  int first_;
  unsigned thread_ = unhoisted_thread();
};

}  // namespace attnkit::gpu::linear
