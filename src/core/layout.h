// Checks of arrays laid out as [batch, seq, heads, dim], or as [tokens, heads, dim] when packed.
#pragma once

#include "core/checks.h"
#include "core/mask/band.h"

namespace attnkit {

// Counted from the last axis, so that they hold with and without a batch axis.
inline constexpr int kDimAxis = 1, kHeadAxis = 2, kSeqAxis = 3, kBatchAxis = 4;

inline std::int64_t extent(const Argument& array, int axis) {
  return array.view().shape[array.view().rank - axis];
}

/// These check an array's kind of dtype, and that it is on the device of `q`.
inline Argument floats_beside(const Argument& q, std::string_view name, const TensorView& view) {
  const Argument array(name, view);
  array.expect_floats();
  array.expect_device_of(q);
  return array;
}

inline Argument indices_beside(const Argument& q, std::string_view name, const TensorView& view) {
  const Argument array(name, view);
  array.expect_indices();
  array.expect_device_of(q);
  return array;
}

inline Argument offsets_beside(const Argument& q, std::string_view name, const TensorView& view) {
  const Argument offsets = indices_beside(q, name, view);
  if (view.rank != 1 || view.shape[0] < 1 || view.shape[0] > kMaxLength) {
    offsets.refuse_shape("shape [sequences + 1]");
  }
  return offsets;
}

bool is_packed(const auto& options) {
  if (options.cu_seqlens_k && !options.cu_seqlens_q) {
    refuse("cu_seqlens_q", "offsets to go with cu_seqlens_k", "none");
  }
  return options.cu_seqlens_q.has_value();
}

/// `axes` describes the `rank` axes for the message.
inline void expect_rank(const Argument& array, int rank, std::string_view axes) {
  if (array.view().rank != rank) array.refuse_shape(text(rank, " axes ", axes));
  for (const std::int64_t length : shape_of(array.view())) {
    if (length > kMaxLength) array.refuse_shape(text("no extent above ", kMaxLength));
  }
}

/// The same for an array that ends with its heads and their dimension.
inline void expect_axes(const Argument& array, int rank, std::string_view axes) {
  expect_rank(array, rank, axes);
  if (extent(array, kHeadAxis) == 0) array.refuse_shape("at least one head");
  if (extent(array, kDimAxis) == 0) array.refuse_shape("a head dimension of at least 1");
}

inline constexpr std::string_view kPackedAxes = "[tokens, heads, dim] with cu_seqlens_q";

inline void expect_layout(const Argument& array, bool packed, std::string_view axes = kPackedAxes) {
  expect_axes(array, packed ? 3 : 4, packed ? axes : "[batch, seq, heads, dim]");
}

inline void expect_same(std::string_view what, int axis, const Argument& array,
                        const Argument& other) {
  if (extent(array, axis) != extent(other, axis)) {
    refuse(array.name(), text(what, " ", extent(other, axis), " like ", other.name()),
           text(extent(array, axis), " in shape ", shape_of(array.view())));
  }
}

/// Tokens of the dtype, device and batch of `q`, which may be `array` itself.
inline void expect_tokens(const Argument& array, const Argument& q, bool packed,
                          std::string_view packed_axes = kPackedAxes) {
  array.expect_device_of(q);
  array.expect_dtype_of(q);
  expect_layout(array, packed, packed_axes);
  if (!packed) expect_same("batch size", kBatchAxis, array, q);
}

inline void expect_heads_and_keys_agree(const Argument& q, const Argument& k, const Argument& v) {
  expect_same("head dimension", kDimAxis, k, q);
  expect_same("length", kSeqAxis, v, k);
  expect_same("head count", kHeadAxis, v, k);
  if (extent(q, kHeadAxis) % extent(k, kHeadAxis) != 0) {
    refuse("q", text("a multiple of the ", extent(k, kHeadAxis), " heads of ", k.name()),
           text(extent(q, kHeadAxis), " heads"));
  }
}

}  // namespace attnkit
