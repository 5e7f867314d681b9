// Which head of which token each row of a work is. A thread's two rows, which are 8 apart, are
// neighbouring heads of one token.
#pragma once

#include "cuda/gather/work_row.cuh"
#include "cuda/sm90/wide/tuning.h"

namespace attnkit::gpu::sm90 {

ATTNKIT_DEVICE int token_at(const Lists& lists, unsigned place) {
  return static_cast<int>((place << lists.token_shift) / kWideRows);
}

ATTNKIT_DEVICE WorkRow work_row(const Lists& lists, const ListWork& work, int row) {
  const int place = (row & ~15) + (row & 7) * 2 + (row >> 3 & 1);
  const int token = token_at(lists, place % kWideRows);
  return {work, token, place - (token * kWideRows >> lists.token_shift)};
}

/// Among the tokens of its work, for a thread of a consumer.
ATTNKIT_DEVICE int own_token(const Lists& lists) {
  return token_at(lists, unhoisted_thread() / kLanesPerRow * 2 % kWideRows);
}

}  // namespace attnkit::gpu::sm90
