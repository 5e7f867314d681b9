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

inline void expect_offsets_shape(const Argument& offsets) {
  const TensorView& view = offsets.view();
  if (view.rank != 1 || view.shape[0] < 1 || view.shape[0] > kMaxLength) {
    offsets.refuse_shape("shape [sequences + 1]");
  }
}

/// `axes` describes the `rank` axes for the message.
inline void expect_axes(const Argument& array, int rank, std::string_view axes) {
  if (array.view().rank != rank) array.refuse_shape(text(rank, " axes ", axes));
  for (const std::int64_t length : shape_of(array.view())) {
    if (length > kMaxLength) array.refuse_shape(text("no extent above ", kMaxLength));
  }
  if (extent(array, kHeadAxis) == 0) array.refuse_shape("at least one head");
  if (extent(array, kDimAxis) == 0) array.refuse_shape("a head dimension of at least 1");
}

inline void expect_layout(const Argument& array, bool packed) {
  expect_axes(array, packed ? 3 : 4,
              packed ? "[tokens, heads, dim] with cu_seqlens_q" : "[batch, seq, heads, dim]");
}

inline void expect_same(std::string_view what, int axis, const Argument& array,
                        const Argument& other) {
  if (extent(array, axis) != extent(other, axis)) {
    refuse(array.name(), text(what, " ", extent(other, axis), " like ", other.name()),
           text(extent(array, axis), " in shape ", shape_of(array.view())));
  }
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
