// Causal and window masks in closed form: a band of diagonals.
#pragma once

#include "core/host_device.h"

namespace attnkit {

/// The most rows in an array's sequence or token axis. Sums of three such values fit an int.
inline constexpr int kMaxLength = 1 << 29;

/// A half-open run of rows, keys or tiles.
struct Range {
  int begin = 0;
  int end = 0;

  [[nodiscard]] ATTNKIT_HOST_DEVICE int size() const { return max_of(end - begin, 0); }
  [[nodiscard]] ATTNKIT_HOST_DEVICE bool contains(int at) const { return begin <= at && at < end; }

  /// Its first element from `at` on, or kMaxLength if it has none.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int first_from(int at) const {
    return max_of(begin, at) < end ? max_of(begin, at) : kMaxLength;
  }
};

/// One sequence: its place in the batch and, when packed, on the token axes.
struct Sequence {
  int index = 0;
  int q_begin = 0, q_len = 0;
  int k_begin = 0, k_len = 0;

  /// The key on a row's bottom-right aligned diagonal.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int position(int row) const { return row + k_len - q_len; }
};

/// The row at position p sees the keys p + low to p + high, both included.
struct Band {
  int low = -kMaxLength;
  int high = kMaxLength;

  [[nodiscard]] ATTNKIT_HOST_DEVICE bool hides_nothing() const {
    return low <= -kMaxLength && high >= kMaxLength;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE Range keys_of(const Sequence& sequence, int row) const {
    const int position = sequence.position(row);
    return {max_of(position + low, 0), min_of(position + high + 1, sequence.k_len)};
  }

  /// The keys that any row sees.
  [[nodiscard]] ATTNKIT_HOST_DEVICE Range keys_of(const Sequence& sequence) const {
    if (sequence.q_len == 0 || low > high) return {};
    return {keys_of(sequence, 0).begin, keys_of(sequence, sequence.q_len - 1).end};
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE Range rows_of(const Sequence& sequence, int key) const {
    const int diagonal_row = key - sequence.position(0);
    return {max_of(diagonal_row - high, 0), min_of(diagonal_row - low + 1, sequence.q_len)};
  }
};

}  // namespace attnkit
