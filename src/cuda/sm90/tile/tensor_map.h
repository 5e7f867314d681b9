// Describes a [batch, seq, heads, dim] array to TMA.
#pragma once

#include <cuda.h>

#include "attnkit/tensor.h"

namespace attnkit::gpu::sm90 {

/// Rows past the end of a sequence read as zeros, packed or not.
///
/// The engine checks bounds only against fixed extents. A packed sequence is therefore addressed as
/// the last rows of a window, and the batch coordinate slides that window so that it ends where the
/// sequence does. A fifth coordinate steps back by the window's length, by wrapping around 2^64.
/// The map's address must stay valid: a box that lies past the last column faults otherwise.
struct TensorMap {
  CUtensorMap map;
  int window_rows = 0;  ///< 0 when not packed
};

/// `array` has aligned rows. Each copy moves `tile_rows` rows of one 64-column panel. Two fp8
/// elements make one column.
TensorMap make_tensor_map(const TensorView& array, bool packed, int tile_rows);

}  // namespace attnkit::gpu::sm90
