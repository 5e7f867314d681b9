#include "cuda/gather/key_sums.cuh"

#include <bit>

#include "cuda/runtime/strided.cuh"

namespace attnkit::gpu {
namespace {

ATTNKIT_DEVICE double unit_of(const KeySums& sums, std::int64_t row) {
  return sums.largest[row] < size_bits(kInfinity) ? 1.0 / units_per_one(sums, row) : NAN;
}

__global__ void round_kernel(const KeySums sums, const Strided gradient, bool adds) {
  const int runs = ceil_div(static_cast<int>(gradient.shape[3]), Run::kLength);
  for_each_item(gradient.rows() * runs, [&](std::int64_t item) {
    Strided::Index index = gradient.index_of_row(item / runs);
    const int first = index.at[3] = item % runs * Run::kLength;
    const std::int64_t row = sums.first_row(index.at[0], index.at[2]) + index.at[1];
    Run run = adds ? gradient.read_run(index) : Run{};
    if (sums.mode == KeySums::Mode::kFloats) {
      const float* floats = static_cast<const float*>(sums.sums) + row * sums.width;
#pragma unroll
      for (int i = 0; i < Run::kLength; ++i) run.values[i] += floats[sums.place_of(first + i)];
    } else {
      const auto* integers = static_cast<const long long*>(sums.sums) + row * sums.width + first;
      const double unit = unit_of(sums, row);
#pragma unroll
      for (int i = 0; i < Run::kLength; ++i)
        run.values[i] += static_cast<float>(integers[i] * unit);
    }
    gradient.write_run(index, run);
  });
}

__global__ void round_bias_kernel(const KeySums sums, const Strided gradient) {
  for_each_item(gradient.rows() * gradient.shape[3], [&](std::int64_t at) {
    Strided::Index index = gradient.index_of_row(at / gradient.shape[3]);
    index.at[3] = at % gradient.shape[3];
    const auto* floats = static_cast<const float*>(sums.sums);
    const auto* integers = static_cast<const long long*>(sums.sums);
    gradient.write(gradient.offset(index),
                   sums.mode == KeySums::Mode::kFloats
                       ? floats[at]
                       : static_cast<float>(integers[at] * unit_of(sums, at)));
  });
}

KeySums with_floats(KeySums sums, std::int64_t rows, Queue& queue) {
  sums.sums = queue.zeroed_scratch<float>(rows * sums.width);
  return sums;
}

KeySums with_integers(KeySums sums, std::int64_t rows, std::int64_t shares, Queue& queue) {
  sums.sums = queue.zeroed_scratch<std::int64_t>(rows * sums.width);
  sums.largest = queue.zeroed_scratch<std::uint32_t>(rows);
  sums.share_bits = 61 - std::bit_width(static_cast<std::uint64_t>(shares));
  sums.mode = KeySums::Mode::kMeasure;
  return sums;
}

KeySums shaped_like(const TensorView& gradient) {
  return {.kv_heads = static_cast<int>(gradient.shape[2]),
          .keys = static_cast<int>(gradient.shape[1]),
          .width = round_up(static_cast<int>(gradient.shape[3]), 64)};
}

}  // namespace

KeySums KeySums::of(const TensorView& gradient, Layout layout, Queue& queue) {
  KeySums sums = shaped_like(gradient);
  sums.layout = layout;
  return with_floats(sums, sums.first_row(gradient.shape[0], 0), queue);
}

KeySums KeySums::exact(const TensorView& gradient, std::int64_t shares, Queue& queue) {
  const KeySums sums = shaped_like(gradient);
  return with_integers(sums, sums.first_row(gradient.shape[0], 0), shares, queue);
}

KeySums KeySums::of_bias(const TensorView& gradient, std::int64_t shares, bool is_exact,
                         Queue& queue) {
  return is_exact && shares > 1 ? with_integers({.width = 1}, gradient.elements(), shares, queue)
                                : with_floats({.width = 1}, gradient.elements(), queue);
}

void round_key_sums(const KeySums& sums, const TensorView& gradient, bool adds, Queue& queue) {
  queue.launch(round_kernel, queue.grid_for(ceil_div(gradient.elements(), Run::kLength)), sums,
               Strided::of(gradient), adds);
}

void round_bias_sums(const KeySums& sums, const TensorView& gradient, Queue& queue) {
  queue.launch(round_bias_kernel, queue.grid_for(gradient.elements()), sums, Strided::of(gradient));
}

}  // namespace attnkit::gpu
