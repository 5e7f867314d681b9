// With w = exp(lse - merged lse) for each part:
//   merged = sum of w * out,   d_out = w * d_merged,
//   d_lse = w * (d_merged . out - d_merged . merged + d_merged_lse).
#include "cuda/common/merge.h"

#include <algorithm>

#include "cuda/common/arrays.h"
#include "cuda/common/strided.cuh"

namespace attnkit::gpu {
namespace {

constexpr int kLanesPerRow = 8;
constexpr int kRunLength = 8;

/// Up to eight neighbouring elements of a row.
struct Run {
  float values[kRunLength] = {};
};

struct Part {
  Strided out, lse;
  bool vectorised = false;

  static Part of(const Partial& part) {
    return {Strided::of(part.out), Strided::of(part.lse),
            has_aligned_rows(part.out) && part.out.shape[3] % kRunLength == 0};
  }

  ATTNKIT_DEVICE float read_lse(const Strided::Index& row) const {
    return lse.read(lse.offset(row));
  }

  ATTNKIT_DEVICE Run read(const Strided::Index& row, int first) const {
    const std::int64_t at = out.offset(row) + first * out.strides[3];
    if (vectorised && out.dtype == DType::kBFloat16) return read_run<__nv_bfloat16>(at);
    if (vectorised && out.dtype == DType::kFloat16) return read_run<__half>(at);
    if (vectorised && out.dtype == DType::kFloat32) return read_run<float>(at);
    Run run;
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      if (first + i < out.shape[3]) run.values[i] = out.read(at + i * out.strides[3]);
    }
    return run;
  }

  ATTNKIT_DEVICE void write(const Strided::Index& row, int first, const Run& run) const {
    const std::int64_t at = out.offset(row) + first * out.strides[3];
    if (vectorised && out.dtype == DType::kBFloat16) return write_run<__nv_bfloat16>(at, run);
    if (vectorised && out.dtype == DType::kFloat16) return write_run<__half>(at, run);
    if (vectorised && out.dtype == DType::kFloat32) return write_run<float>(at, run);
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      if (first + i < out.shape[3]) out.write(at + i * out.strides[3], run.values[i]);
    }
  }

 private:
  template <class Element>
  struct alignas(16) Stored {
    Element values[kRunLength];
  };

  template <class Element>
  ATTNKIT_DEVICE Run read_run(std::int64_t at) const {
    const auto stored = *reinterpret_cast<Stored<Element>*>(static_cast<Element*>(out.data) + at);
    Run run;
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) run.values[i] = static_cast<float>(stored.values[i]);
    return run;
  }

  template <class Element>
  ATTNKIT_DEVICE void write_run(std::int64_t at, const Run& run) const {
    Stored<Element> stored;
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) stored.values[i] = static_cast<Element>(run.values[i]);
    *reinterpret_cast<Stored<Element>*>(static_cast<Element*>(out.data) + at) = stored;
  }
};

/// A few parts travel as kernel arguments; more are first copied to the device, a few at a time.
struct Parts {
  static constexpr int kInline = 8;

  int count = 0;
  const Part* on_device = nullptr;
  Part few[kInline];

  ATTNKIT_DEVICE const Part& operator[](int index) const {
    return on_device != nullptr ? on_device[index] : few[index];
  }
};

__global__ void upload_kernel(const __grid_constant__ Parts parts, Part* to) {
  to[threadIdx.x] = parts[threadIdx.x];
}

Parts parts_of(std::span<const Partial> partials, Queue& queue) {
  Parts parts{.count = static_cast<int>(partials.size())};
  if (parts.count <= Parts::kInline) {
    std::ranges::transform(partials, parts.few, Part::of);
    return parts;
  }
  auto* on_device = queue.scratch<Part>(parts.count);
  for (int first = 0; first < parts.count; first += Parts::kInline) {
    const int count = std::min(Parts::kInline, parts.count - first);
    queue.launch(upload_kernel, {1, count}, parts_of(partials.subspan(first, count), queue),
                 on_device + first);
  }
  parts.on_device = on_device;
  return parts;
}

/// One row of every part, shared by eight lanes.
class Row {
 public:
  ATTNKIT_DEVICE Row(const Parts& parts, std::int64_t thread)
      : index(parts[0].out.index_of_row(thread / kLanesPerRow)), parts_(parts) {
    for (int at = 0; at < parts.count; ++at) max_ = fmaxf(max_, parts[at].read_lse(index));
    for (int at = 0; at < parts.count; ++at) sum_ += unnormalised(at);
  }

  ATTNKIT_DEVICE float lse() const { return max_ + logf(sum_); }
  ATTNKIT_DEVICE float weight(int at) const {
    return sum_ == 0.0F ? 0.0F : unnormalised(at) / sum_;
  }

  template <class Visit>
  ATTNKIT_DEVICE void for_each_run(Visit visit) const {
    for (int first = threadIdx.x % kLanesPerRow * kRunLength; first < parts_[0].out.shape[3];
         first += kLanesPerRow * kRunLength) {
      visit(first);
    }
  }

  /// A part of weight 0 is not read: its output may hold anything.
  ATTNKIT_DEVICE Run weighted(const Part& part, int first, float weight, Run sum = {}) const {
    if (weight == 0.0F) return sum;
    const Run run = part.read(index, first);
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) sum.values[i] += weight * run.values[i];
    return sum;
  }

  ATTNKIT_DEVICE float dot(const Part& a, const Part& b) const {
    float sum = 0.0F;
    for_each_run([&](int first) {
      const Run x = a.read(index, first), y = b.read(index, first);
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) sum += x.values[i] * y.values[i];
    });
    for (int distance = 1; distance < kLanesPerRow; distance *= 2) {
      sum += __shfl_xor_sync(lanes(), sum, distance);
    }
    return sum;
  }

  /// Waits for the other lanes' reads, since the result may overwrite a part.
  ATTNKIT_DEVICE void write_lse(const Part& part, float value) const {
    __syncwarp(lanes());
    if (threadIdx.x % kLanesPerRow == 0) part.lse.write(part.lse.offset(index), value);
  }

  const Strided::Index index;

 private:
  ATTNKIT_DEVICE static unsigned lanes() {
    return 0xFFU << lane_index() / kLanesPerRow * kLanesPerRow;
  }

  ATTNKIT_DEVICE float unnormalised(int at) const {
    const float lse = parts_[at].read_lse(index);
    return lse == -kInfinity ? 0.0F : expf(lse - max_);
  }

  const Parts& parts_;
  float max_ = -kInfinity, sum_ = 0.0F;
};

__global__ void merge_kernel(const __grid_constant__ Parts parts, const Part merged) {
  for_each_item(merged.out.rows() * kLanesPerRow, [&](std::int64_t thread) {
    const Row row(parts, thread);
    row.for_each_run([&](int first) {
      Run sum;
      for (int at = 0; at < parts.count; ++at) {
        sum = row.weighted(parts[at], first, row.weight(at), sum);
      }
      merged.write(row.index, first, sum);
    });
    row.write_lse(merged, row.lse());
  });
}

__global__ void merge_backward_kernel(const __grid_constant__ Parts parts, const Part d_merged,
                                      const __grid_constant__ Parts d_parts) {
  for_each_item(d_merged.out.rows() * kLanesPerRow, [&](std::int64_t thread) {
    const Row row(parts, thread);
    float shared_term = d_merged.read_lse(row.index);
    for (int at = 0; at < parts.count; ++at) {
      const float weight = row.weight(at);
      if (weight != 0.0F) shared_term -= weight * row.dot(parts[at], d_merged);
    }
    for (int at = 0; at < parts.count; ++at) {
      const float weight = row.weight(at);
      const float d_lse =
          weight == 0.0F ? 0.0F : weight * (row.dot(parts[at], d_merged) + shared_term);
      row.for_each_run([&](int first) {
        d_parts[at].write(row.index, first, row.weighted(d_merged, first, weight));
      });
      row.write_lse(d_parts[at], d_lse);
    }
  });
}

}  // namespace

void merge(const MergeProblem& problem, const Partial& merged, Queue& queue) {
  queue.launch(merge_kernel, queue.grid_for(merged.lse.elements() * kLanesPerRow),
               parts_of(problem.parts, queue), Part::of(merged));
}

void merge_backward(const MergeProblem& problem, const Partial& d_merged,
                    std::span<const Partial> d_parts, Queue& queue) {
  queue.launch(merge_backward_kernel, queue.grid_for(d_merged.lse.elements() * kLanesPerRow),
               parts_of(problem.parts, queue), Part::of(d_merged), parts_of(d_parts, queue));
}

}  // namespace attnkit::gpu
