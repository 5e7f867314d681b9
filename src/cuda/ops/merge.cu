// With w = exp(lse - merged lse) for each part:
//   merged = sum of w * out,   d_out = w * d_merged,
//   d_lse = w * (d_merged . out - d_merged . merged + d_merged_lse).
#include "cuda/ops/merge.h"

#include <algorithm>

#include "attnkit/error.h"
#include "cuda/softmax/partial.cuh"

namespace attnkit::gpu {
namespace {

constexpr int kLanesPerRow = 8;

struct Part {
  Strided out, lse;

  static Part of(const Partial& part) { return {Strided::of(part.out), Strided::of(part.lse)}; }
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
  if (partials[0].out.dtype == DType::kFloat64) {
    throw Unsupported("the GPU merge takes outs of dtype bfloat16, float16 or float32 only");
  }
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

/// One row of the arrays, shared by eight lanes.
class Row {
 public:
  ATTNKIT_DEVICE Row(const Strided& like, std::int64_t thread)
      : index_(like.index_of_row(thread / kLanesPerRow)), length_(like.shape[3]) {}

  ATTNKIT_DEVICE float lse(const Part& part) const {
    return part.lse.read(part.lse.offset(index_));
  }

  template <class Visit>
  ATTNKIT_DEVICE void for_each_run(Visit visit) const {
    Strided::Index run = index_;
    for (run.at[3] = threadIdx.x % kLanesPerRow * Run::kLength; run.at[3] < length_;
         run.at[3] += kLanesPerRow * Run::kLength) {
      visit(run);
    }
  }

  ATTNKIT_DEVICE float dot(const Part& a, const Part& b) const {
    float sum = 0.0F;
    for_each_run([&](const Strided::Index& run) {
      const Run x = a.out.read_run(run), y = b.out.read_run(run);
#pragma unroll
      for (int i = 0; i < Run::kLength; ++i) sum += x.values[i] * y.values[i];
    });
    for (int distance = 1; distance < kLanesPerRow; distance *= 2) {
      sum += __shfl_xor_sync(lanes(), sum, distance);
    }
    return sum;
  }

  /// Takes the first lane's value, once the others have read all: the result may overwrite a part.
  ATTNKIT_DEVICE void write_lse(const Part& part, float value) const {
    __syncwarp(lanes());
    if (threadIdx.x % kLanesPerRow == 0) part.lse.write(part.lse.offset(index_), value);
  }

  /// The merge of the parts' lse alone.
  ATTNKIT_DEVICE PartialRun totals(const Parts& parts) const {
    PartialRun merged;
    for (int at = 0; at < parts.count; ++at) merged.absorb(PartialRun::of({}, lse(parts[at])));
    return merged;
  }

 private:
  ATTNKIT_DEVICE static unsigned lanes() {
    return 0xFFU << lane_index() / kLanesPerRow * kLanesPerRow;
  }

  Strided::Index index_;
  std::int64_t length_;
};

__global__ void merge_kernel(const __grid_constant__ Parts parts, const Part merged) {
  for_each_item(merged.out.rows() * kLanesPerRow, [&](std::int64_t thread) {
    const Row row(merged.out, thread);
    row.for_each_run([&](const Strided::Index& run) {
      PartialRun sum;
      for (int at = 0; at < parts.count; ++at) {
        sum.absorb(PartialRun::of(parts[at].out.read_run(run), row.lse(parts[at])));
      }
      merged.out.write_run(run, sum.out());
    });
    row.write_lse(merged, row.totals(parts).lse());
  });
}

__global__ void merge_backward_kernel(const __grid_constant__ Parts parts, const Part d_merged,
                                      const __grid_constant__ Parts d_parts) {
  for_each_item(d_merged.out.rows() * kLanesPerRow, [&](std::int64_t thread) {
    const Row row(d_merged.out, thread);
    const PartialRun totals = row.totals(parts);
    const auto weight_of = [&](const Part& part) {
      const float lse = row.lse(part);
      return lse == -kInfinity ? 0.0F : expf(lse - totals.max) / totals.sum;
    };

    // A part of weight 0 is not read: its output may hold anything.
    float shared_term = row.lse(d_merged);
    for (int at = 0; at < parts.count; ++at) {
      const float weight = weight_of(parts[at]);
      if (weight != 0.0F) shared_term -= weight * row.dot(parts[at], d_merged);
    }
    for (int at = 0; at < parts.count; ++at) {
      const float weight = weight_of(parts[at]);
      const bool empty = weight == 0.0F;
      const float d_lse = empty ? 0.0F : weight * (row.dot(parts[at], d_merged) + shared_term);
      row.for_each_run([&](const Strided::Index& run) {
        d_parts[at].out.write_run(run, empty ? Run{} : d_merged.out.read_run(run) * weight);
      });
      row.write_lse(d_parts[at], d_lse);
    }
  });
}

}  // namespace

void merge(std::span<const Partial> parts, const Partial& merged, Queue& queue) {
  queue.launch(merge_kernel, queue.grid_for(merged.lse.elements() * kLanesPerRow),
               parts_of(parts, queue), Part::of(merged));
}

void merge_backward(std::span<const Partial> parts, const Partial& d_merged,
                    std::span<const Partial> d_parts, Queue& queue) {
  queue.launch(merge_backward_kernel, queue.grid_for(d_merged.lse.elements() * kLanesPerRow),
               parts_of(parts, queue), Part::of(d_merged), parts_of(d_parts, queue));
}

}  // namespace attnkit::gpu
