// Adds a transposed product, of 128 columns by 64 keys, to KeySums.
#pragma once

#include "cuda/gather/key_sums.cuh"
#include "cuda/gather/lists.h"
#include "cuda/sm90/wide/row_gather.cuh"

namespace attnkit::gpu::sm90 {

/// A thread's part of such a product: for each of its keys, its first column and those 8, 64 and 72
/// after it.
struct Shares {
  static constexpr int kKeys = kKeysPerStep / kLanesPerRow;

  struct Slots {
    int at[kKeys];

    /// Thread `c` of a row has keys `8 c` to `8 c + 7` of each 32, as the scores were saved.
    ATTNKIT_DEVICE static Slots of(const int* of_step) {
      Slots own;
#pragma unroll
      for (int key = 0; key < kKeys; key += 4) {
        const int first = key / 8 * 32 + 4 * thread_column() + key % 8;
        const auto [a, b, c, d] = __ldg(reinterpret_cast<const int4*>(of_step + first));
        own.at[key] = a, own.at[key + 1] = b, own.at[key + 2] = c, own.at[key + 3] = d;
      }
      return own;
    }
  };

  Slots slots;
  float4 values[kKeys];

  Shares() = default;

  ATTNKIT_DEVICE Shares(const Slots& of_keys, Accumulator<kKeysPerStep> (&halves)[2])
      : slots(of_keys) {
#pragma unroll
    for (int key = 0; key < kKeys; ++key) {
      const int at = key / 2 * 8 + key % 2;
      values[key] = {halves[0].at(0, at), halves[0].at(1, at), halves[1].at(0, at),
                     halves[1].at(1, at)};
    }
  }

  template <class Visit>
  ATTNKIT_DEVICE void for_each(Visit visit) const {
#pragma unroll
    for (int key = 0; key < kKeys; ++key) visit(slots.at[key], values[key]);
  }
};

/// Whole warps call everything here.
class KeyAdder {
 public:
  /// The last slab may lack its second 64 columns.
  ATTNKIT_DEVICE KeyAdder(const KeySums& sums, std::int64_t first_row, int own_column,
                          bool has_both_halves)
      : sums_(sums),
        first_row_(first_row),
        column_(own_column),
        has_both_halves_(has_both_halves),
        floats_(static_cast<float*>(sums.sums) + first_row * sums.width +
                sums.place_of(own_column)) {}

  ATTNKIT_DEVICE void add_whole(int slot, float4 share) const {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(floats_of(slot)), "f"(share.x), "f"(share.y), "f"(share.z), "f"(share.w));
  }

  ATTNKIT_DEVICE void add(const Shares& shares) const {
    if (sums_.mode == KeySums::Mode::kMeasure) return measure(shares);
    if (sums_.mode == KeySums::Mode::kFixedPoint) return add_integers(shares);
    shares.for_each([&](int slot, float4 share) {
      if (slot < 0) return;
      if (has_both_halves_) return add_whole(slot, share);
      asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(floats_of(slot)), "f"(share.x),
                   "f"(share.y));
    });
  }

 private:
  ATTNKIT_DEVICE float* floats_of(int slot) const {
    return indexed(floats_, slot, 4 * sums_.width);
  }

  ATTNKIT_DEVICE void measure(const Shares& shares) const {
    shares.for_each([&](int slot, float4 share) {
      std::uint32_t largest = max(max(size_bits(share.x), size_bits(share.y)),
                                  max(size_bits(share.z), size_bits(share.w)));
#pragma unroll
      for (int distance = kLanesPerRow; distance < kWarpSize; distance *= 2) {
        largest = max(largest, __shfl_xor_sync(kAllLanes, largest, distance));
      }
      if (slot >= 0 && thread_row() == 0) atomicMax(&sums_.largest[first_row_ + slot], largest);
    });
  }

  ATTNKIT_DEVICE void add_integers(const Shares& shares) const {
    double units[Shares::kKeys];
#pragma unroll
    for (int key = 0; key < Shares::kKeys; ++key) {
      units[key] = units_per_one(sums_, first_row_ + max(shares.slots.at[key], 0));
    }
    const double* own_units = units;
    shares.for_each([&](int slot, float4 share) {
      const auto add_one = [&, units = *own_units++](int offset, float value) {
        if (slot >= 0) add_fixed_point(sums_, first_row_ + slot, column_ + offset, value, units);
      };
      add_one(0, share.x), add_one(8, share.y);
      if (has_both_halves_) add_one(64, share.z), add_one(72, share.w);
    });
  }

  const KeySums& sums_;
  std::int64_t first_row_;
  int column_;
  bool has_both_halves_;
  float* floats_;
};

}  // namespace attnkit::gpu::sm90
