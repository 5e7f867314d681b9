// Moves new keys or values into a cache, a run at a time.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>

#include "cuda/decode/decode.h"
#include "cuda/runtime/strided.cuh"

namespace attnkit::gpu {

/// `to` has the dtype of `from` and gets its very bits, or is fp8 and gets it divided by `scale`.
struct Transfer {
  Strided from, to;
  HeadScale scale;

  ATTNKIT_HOST_DEVICE int runs_per_row() const {
    return ceil_div(static_cast<int>(to.shape[3]), Run::kLength);
  }
  ATTNKIT_HOST_DEVICE int runs_per_token() const {
    return static_cast<int>(to.shape[2]) * runs_per_row();
  }

  /// Both indices name the same head and column.
  ATTNKIT_DEVICE void move_run(const Strided::Index& source, const Strided::Index& target) const {
    if (to.dtype == DType::kFloat8E4M3) return quantise(source, target);
    switch (size_of(to.dtype)) {
      case 2:
        return copy<std::uint16_t>(source, target);
      case 4:
        return copy<std::uint32_t>(source, target);
      default:
        return copy<std::uint64_t>(source, target);
    }
  }

 private:
  template <class Bits>
  ATTNKIT_DEVICE void copy(const Strided::Index& source, const Strided::Index& target) const {
    const Bits* read = static_cast<const Bits*>(from.data) + from.offset(source);
    Bits* written = static_cast<Bits*>(to.data) + to.offset(target);
    if (from.whole_runs && to.whole_runs) {
      constexpr int kVectors = Run::kLength * sizeof(Bits) / sizeof(uint4);
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        reinterpret_cast<uint4*>(written)[i] = reinterpret_cast<const uint4*>(read)[i];
      }
      return;
    }
    const auto count = static_cast<int>(to.shape[3] - target.at[3]);
#pragma unroll 1
    for (int i = 0; i < min(count, Run::kLength); ++i) {
      written[i * to.strides[3]] = read[i * from.strides[3]];
    }
  }

  ATTNKIT_DEVICE void quantise(const Strided::Index& source, const Strided::Index& target) const {
    const Run run = from.read_run(source);
    const float divisor = scale[static_cast<int>(target.at[2])];
    std::uint64_t bytes = 0;
#pragma unroll
    for (int i = 0; i < Run::kLength; i += 2) {
      const float2 pair{run.values[i] / divisor, run.values[i + 1] / divisor};
      bytes |= std::uint64_t{__nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3)} << 8 * i;
    }
    std::uint8_t* written = static_cast<std::uint8_t*>(to.data) + to.offset(target);
    if (to.whole_runs) {
      *reinterpret_cast<std::uint64_t*>(written) = bytes;
      return;
    }
    const auto count = static_cast<int>(to.shape[3] - target.at[3]);
#pragma unroll 1
    for (int i = 0; i < min(count, Run::kLength); ++i) {
      written[i * to.strides[3]] = static_cast<std::uint8_t>(bytes >> 8 * i);
    }
  }
};

}  // namespace attnkit::gpu
