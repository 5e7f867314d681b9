// Rotary position embedding of a decoding step's queries and keys, as every backend computes it.
#pragma once

#include <cstdint>

#include "attnkit/tensor.h"
#include "core/sequences.h"

namespace attnkit {

/// A checked call. No value in `lengths` leads it out of bounds.
struct RotaryProblem {
  /// The queries or the keys, as [batch, tokens, heads, dim].
  struct Part {
    const void* from = nullptr;
    std::int64_t strides[4] = {};
    void* to = nullptr;  ///< contiguous
    DType dtype = DType::kFloat32;
    int tokens = 0, heads = 0;
    /// Whether token n takes the position length + n. If not, they all take the length.
    bool advances = true;
  };

  /// [positions, pairs]
  struct Table {
    const void* data = nullptr;
    DType dtype = DType::kFloat32;
    std::int64_t position_stride = 0, pair_stride = 0;

    template <class Real>
    [[nodiscard]] ATTNKIT_HOST_DEVICE Real at(int position, int pair) const {
      return read_real<Real>(data, dtype, position * position_stride + pair * pair_stride);
    }
  };

  Part parts[2];  ///< q, then k
  Table cos, sin;
  TokenOffsets lengths;
  std::int64_t* checked_lengths = nullptr;
  int batch = 0, dim = 0, positions = 0, pairs = 0;
  /// The greatest length that leaves room for the step in the tables.
  int max_length = 0;
  bool interleaved = false;

  [[nodiscard]] ATTNKIT_HOST_DEVICE std::int64_t rows_of(const Part& part) const {
    return std::int64_t{batch} * part.tokens * part.heads;
  }

  ATTNKIT_HOST_DEVICE void check_length(int sequence) const {
    const std::int64_t length = lengths[sequence];
    checked_lengths[sequence] = length > max_length ? -1 : length;
  }

  /// Writes every `step`th pair of one row's columns, from the `first` on. Each is rounded once.
  template <class Real>
  ATTNKIT_HOST_DEVICE void turn(const Part& part, int sequence, int token, int head, int first,
                                int step) const {
    const int last = positions - 1;
    const int position =
        min_of(clamp_index(lengths[sequence], last) + (part.advances ? token : 0), last);
    const std::int64_t source =
        sequence * part.strides[0] + token * part.strides[1] + head * part.strides[2];
    const std::int64_t target =
        ((std::int64_t{sequence} * part.tokens + token) * part.heads + head) * dim;
    const auto read = [&](int column) {
      return read_real<Real>(part.from, part.dtype, source + column * part.strides[3]);
    };
    for (int pair = first; pair < pairs; pair += step) {
      const int real = interleaved ? 2 * pair : pair;
      const int imaginary = real + (interleaved ? 1 : pairs);
      const Real x = read(real), y = read(imaginary);
      const Real c = cos.at<Real>(position, pair), s = sin.at<Real>(position, pair);
      write_real(part.to, part.dtype, target + real, x * c - y * s);
      write_real(part.to, part.dtype, target + imaginary, x * s + y * c);
    }
    for (int column = 2 * pairs + first; column < dim; column += step) {
      write_real(part.to, part.dtype, target + column, read(column));
    }
  }
};

}  // namespace attnkit
