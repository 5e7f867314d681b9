#include "cuda/ops/arrays.h"

#include <climits>
#include <cstdint>

#include "core/elements.h"
#include "cuda/runtime/divisor.h"
#include "cuda/runtime/element_types.cuh"
#include "cuda/runtime/strided.cuh"

namespace attnkit::gpu {
namespace {

constexpr int kAlignment = 16;

/// Each element of `to` is the sum of `terms` elements of `from`, `term_stride` apart.
__global__ void sum_kernel(Strided to, Strided from, std::int64_t terms, std::int64_t term_stride) {
  for_each_element(to, [&](const Strided::Index& index) {
    const std::int64_t first = from.offset(index);
    float sum = from.read(first);
    for (std::int64_t term = 1; term < terms; ++term) sum += from.read(first + term * term_stride);
    to.write(to.offset(index), sum);
  });
}

/// The extents of an array of whole runs, but for its first.
struct RunGrid {
  Divisor runs, heads, rows;
  int count;
};

/// The same a run at a time, with several terms on their way at once.
template <class Element>
__global__ void sum_runs_kernel(Strided to, Strided from, RunGrid grid, int terms,
                                std::int64_t term_stride) {
  for_each_item(grid.count, [&](int item) {
    const int row = item / grid.runs, plane = row / grid.heads;
    const Strided::Index index{plane / grid.rows, plane % grid.rows, row % grid.heads,
                               item % grid.runs * Run::kLength};
    const Element* first = static_cast<const Element*>(from.data) + from.offset(index);
    Run sum = Run::load(first);
#pragma unroll 3
    for (int term = 1; term < terms; ++term) {
      const Run run = Run::load(first + term * term_stride);
#pragma unroll
      for (int i = 0; i < Run::kLength; ++i) sum.values[i] += run.values[i];
    }
    to.write_run(index, sum);
  });
}

__global__ void add_kernel(Strided to, Strided from) {
  const std::int64_t runs = ceil_div(to.shape[3], Run::kLength);
  for_each_item(to.rows() * runs, [&](std::int64_t item) {
    Strided::Index index = to.index_of_row(item / runs);
    index.at[3] = item % runs * Run::kLength;
    Run sum = to.read_run(index);
    const Run term = from.read_run(index);
#pragma unroll
    for (int i = 0; i < Run::kLength; ++i) sum.values[i] += term.values[i];
    to.write_run(index, sum);
  });
}

__global__ void fill_kernel(Strided array, float value) {
  for_each_element(array,
                   [&](const Strided::Index& index) { array.write(array.offset(index), value); });
}

__global__ void gather_indices_kernel(Strided to, Strided from) {
  for_each_element(to, [&](const Strided::Index& index) {
    static_cast<std::int64_t*>(to.data)[to.offset(index)] =
        read_index(from.data, from.dtype, from.offset(index));
  });
}

void sum_along(int axis, const TensorView& to, TensorView from, Queue& queue) {
  const std::int64_t terms = from.shape[axis] / to.shape[axis], term_stride = from.strides[axis];
  const Strided target = Strided::of(to);
  Strided source = Strided::of(from);
  source.strides[axis] *= terms;
  const std::int64_t runs = to.elements() / Run::kLength;
  if (target.whole_runs && source.whole_runs && source.shape[3] == target.shape[3] &&
      is_element(from.dtype) && runs <= INT_MAX) {
    const auto extent = [&](int at) { return static_cast<int>(target.shape[at]); };
    const RunGrid grid{extent(3) / Run::kLength, extent(2), extent(1), static_cast<int>(runs)};
    with_element(from.dtype, [&]<class Element>(Element) {
      queue.launch(sum_runs_kernel<Element>, queue.grid_for(runs), target, source, grid,
                   static_cast<int>(terms), term_stride);
    });
  } else {
    queue.launch(sum_kernel, queue.grid_for(target.threads()), target, source, terms, term_stride);
  }
}

}  // namespace

bool has_aligned_rows(const TensorView& array) {
  constexpr std::int64_t kLargestStride = std::int64_t{1} << 40;
  if (array.elements() == 0) return true;
  const int last = array.rank - 1;
  for (int axis = 0; axis < last; ++axis) {
    const std::int64_t bytes = array.strides[axis] * size_of(array.dtype);
    if (array.shape[axis] > 1 &&
        (bytes < 0 || bytes >= kLargestStride || bytes % kAlignment != 0)) {
      return false;
    }
  }
  return array.strides[last] == 1 && reinterpret_cast<std::uintptr_t>(array.data) % kAlignment == 0;
}

void copy_or_sum(const TensorView& to, TensorView from, Queue& queue) {
  if (to.elements() == 0) return;
  if (from.elements() == 0) return fill(to, 0.0F, queue);
  // One axis at a time, so that no thread is left to sum a whole array.
  for (int axis = 0;; ++axis) {
    TensorView partial = from;
    partial.shape[axis] = to.shape[axis];
    if (partial.elements() == to.elements()) return sum_along(axis, to, from, queue);
    if (partial.shape[axis] == from.shape[axis]) continue;
    partial = queue.scratch_like(partial, DType::kFloat32);
    sum_along(axis, partial, from, queue);
    from = partial;
  }
}

void add_to(const TensorView& to, const TensorView& from, Queue& queue) {
  queue.launch(add_kernel, queue.grid_for(ceil_div(to.elements(), Run::kLength)), Strided::of(to),
               Strided::of(from));
}

void fill(const TensorView& array, float value, Queue& queue) {
  const Strided target = Strided::of(array);
  queue.launch(fill_kernel, queue.grid_for(target.threads()), target, value);
}

TensorView readable(const TensorView& input, Queue& queue) {
  if (has_aligned_rows(input)) return input;
  // A broadcast axis stays one: the gradient of out.sum() becomes a single row.
  TensorView distinct = input;
  for (int axis = 0; axis < input.rank - 1; ++axis) {
    if (input.strides[axis] == 0) distinct.shape[axis] = 1;
  }
  TensorView copy = distinct;
  const int last = input.rank - 1;
  copy.shape[last] = round_up(input.shape[last], std::int64_t{kAlignment / size_of(input.dtype)});
  copy = queue.scratch_like(copy, input.dtype);
  copy.shape = distinct.shape;
  copy_or_sum(copy, distinct, queue);
  copy.shape = input.shape;
  return copy;
}

TensorView writable(const TensorView& output, Queue& queue) {
  return has_aligned_rows(output) ? output : queue.scratch_like(output, output.dtype);
}

void deliver(const TensorView& output, const TensorView& written, Queue& queue) {
  if (written.data != output.data) copy_or_sum(output, written, queue);
}

std::vector<std::int64_t> indices_on_host(const TensorView& indices, Queue& queue) {
  std::vector<std::int64_t> values(indices.elements());
  const Strided gathered = Strided::of(queue.scratch_like(indices, DType::kInt64));
  queue.launch(gather_indices_kernel, queue.grid_for(gathered.threads()), gathered,
               Strided::of(indices));
  check(cudaMemcpyAsync(values.data(), gathered.data, values.size() * sizeof(std::int64_t),
                        cudaMemcpyDeviceToHost, queue.stream()),
        "copying indices to the host");
  check(cudaStreamSynchronize(queue.stream()), "waiting for indices");
  return values;
}

}  // namespace attnkit::gpu
