// The sequences of a call, whether they are batch entries or packed end to end.
#pragma once

#include <cstdint>

#include "core/attention/problem.h"
#include "core/elements.h"
#include "core/mask/band.h"

namespace attnkit {

/// One cu_seqlens array.
struct TokenOffsets {
  const void* data = nullptr;
  DType dtype = DType::kInt32;
  std::int64_t stride = 0;

  ATTNKIT_HOST_DEVICE std::int64_t operator[](int index) const {
    return read_index(data, dtype, index * stride);
  }

  /// A sequence's tokens: whatever the array holds, at most `max_length` within [0, tokens].
  [[nodiscard]] ATTNKIT_HOST_DEVICE Range tokens_of(int index, int tokens, int max_length) const {
    const int begin = clamp_index((*this)[index], tokens);
    const int end = clamp_index((*this)[index + 1], min_of(tokens, begin + max_length));
    return {begin, max_of(begin, end)};
  }

  /// Which of `count` sequences holds `token`; the first or last if none does.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int sequence_of(int token, int count) const {
    int first = 0, last = count - 1;
    while (first < last) {
      const int middle = last - (last - first) / 2;
      if ((*this)[middle] <= token) {
        first = middle;
      } else {
        last = middle - 1;
      }
    }
    return first;
  }
};

struct Sequences {
  int count = 0;
  int q_tokens = 0, k_tokens = 0;  ///< the extents of the arrays' sequence axes
  int max_q_len = kMaxLength, max_k_len = kMaxLength;
  TokenOffsets q_offsets, k_offsets;  ///< null unless packed

  [[nodiscard]] ATTNKIT_HOST_DEVICE bool packed() const { return q_offsets.data != nullptr; }

  /// A sequence's place on the arrays' batch axis.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int batch_of(int index) const { return packed() ? 0 : index; }

  /// Lies inside the arrays even when cu_seqlens is malformed.
  ATTNKIT_HOST_DEVICE Sequence operator[](int index) const {
    if (!packed()) return {index, 0, q_tokens, 0, k_tokens};
    const Range rows = q_offsets.tokens_of(index, q_tokens, max_q_len);
    const Range keys = k_offsets.tokens_of(index, k_tokens, max_k_len);
    return {index, rows.begin, rows.size(), keys.begin, keys.size()};
  }

  /// Whether `sequence` is what cu_seqlens says, with nothing clamped.
  [[nodiscard]] ATTNKIT_HOST_DEVICE bool well_formed(const Sequence& sequence) const {
    return !packed() || (q_offsets[sequence.index] == sequence.q_begin &&
                         q_offsets[sequence.index + 1] == sequence.q_begin + sequence.q_len &&
                         k_offsets[sequence.index] == sequence.k_begin &&
                         k_offsets[sequence.index + 1] == sequence.k_begin + sequence.k_len);
  }
};

/// Reads no array, so it serves any device.
inline Sequences sequences_of(const AttentionProblem& problem) {
  Sequences sequences;
  sequences.count = problem.sequences();
  sequences.q_tokens = problem.q_len();
  sequences.k_tokens = problem.k_len();
  if (const auto& packing = problem.packing) {
    const auto offsets_in = [](const TensorView& array) {
      return TokenOffsets{array.data, array.dtype, array.strides[0]};
    };
    sequences.max_q_len = packing->max_q_len;
    sequences.max_k_len = packing->max_k_len;
    sequences.q_offsets = offsets_in(packing->cu_seqlens_q);
    sequences.k_offsets = offsets_in(packing->cu_seqlens_k);
  }
  return sequences;
}

}  // namespace attnkit
