// The sums that become dk, dv or d_bias when queries scatter their shares by atomic additions.
//
// Floats would add up differently each time. A deterministic call therefore scatters twice: once to
// measure each key's largest share, and once to add 64-bit integers in a unit made from that.
#pragma once

#include <cstdint>

#include "core/host_device.h"
#include "cuda/runtime/queue.h"

namespace attnkit::gpu {

struct KeySums {
  enum class Mode : std::uint8_t { kFloats, kMeasure, kFixedPoint };
  /// `kByThread` puts the columns side by side that one thread of a transposed product holds.
  enum class Layout : std::uint8_t { kInOrder, kByThread };

  /// Columns that are laid out together.
  static constexpr int kSlab = 128;

  void* sums = nullptr;              ///< [batch, kv_heads, keys, width]
  std::uint32_t* largest = nullptr;  ///< for each key, as the bits of a float
  int kv_heads = 0, keys = 0;
  int width = 0;       ///< a multiple of 64
  int share_bits = 0;  ///< of a key's largest share, in fixed point
  Mode mode = Mode::kFloats;
  Layout layout = Layout::kInOrder;

  static KeySums of(const TensorView& gradient, Layout layout, Queue& queue);
  /// For a key with up to so many `shares`. It starts with measuring.
  static KeySums exact(const TensorView& gradient, std::int64_t shares, Queue& queue);
  /// Each element of a bias counts as a key with one column.
  static KeySums of_bias(const TensorView& gradient, std::int64_t shares, bool is_exact,
                         Queue& queue);

  [[nodiscard]] ATTNKIT_HOST_DEVICE std::int64_t first_row(int batch, int kv_head) const {
    return (std::int64_t{batch} * kv_heads + kv_head) * keys;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE int place_of(int column) const {
    if (layout == Layout::kInOrder) return column;
    const int slab = column / kSlab * kSlab, per_thread = min_of(width - slab, int{kSlab}) / 32;
    const int thread = column % 64 / 16 * 8 + column % 8;
    return slab + thread * per_thread + column % kSlab / 64 * 2 + column / 8 % 2;
  }
};

/// Writes the sums to `gradient`, or `adds` them to it.
void round_key_sums(const KeySums& sums, const TensorView& gradient, bool adds, Queue& queue);
void round_bias_sums(const KeySums& sums, const TensorView& gradient, Queue& queue);

}  // namespace attnkit::gpu
