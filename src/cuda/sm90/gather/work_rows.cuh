// Which head of which token each row of a work is. A thread's two rows, which are 8 apart, are
// neighbouring heads of one token.
#pragma once

#include "cuda/gather/lists.h"
#include "cuda/ptx/fragment.cuh"
#include "cuda/sm90/wide/tuning.h"

namespace attnkit::gpu::sm90 {

class WorkRow {
 public:
  ATTNKIT_DEVICE WorkRow(const Lists& lists, const ListWork& work, int row) : work_(work) {
    const int place = (row & ~15) + (row & 7) * 2 + (row >> 3 & 1);
    token_ = token_at(lists, place % kWideRows);
    head_ = place - (token_ * kWideRows >> lists.token_shift);
  }

  /// Among the tokens of its work, for a thread of a consumer.
  ATTNKIT_DEVICE static int own_token(const Lists& lists) {
    return token_at(lists, unhoisted_thread() / kLanesPerRow * 2 % kWideRows);
  }

  /// Or else it only pads the work.
  ATTNKIT_DEVICE bool exists() const { return token_ < work_.tokens && head_ < work_.rows; }

  ATTNKIT_DEVICE int token() const { return work_.token + token_; }
  ATTNKIT_DEVICE int head() const { return work_.head + head_; }
  ATTNKIT_DEVICE int head_in_work() const { return head_; }

  /// Null unless it exists.
  template <class Element>
  ATTNKIT_DEVICE Element* in(const Rows& array) const {
    return exists() ? array.at<Element>(work_.sequence, Axis::kQueries, token(), head()) : nullptr;
  }

 private:
  ATTNKIT_DEVICE static int token_at(const Lists& lists, unsigned place) {
    return static_cast<int>((place << lists.token_shift) / kWideRows);
  }

  const ListWork& work_;
  int token_, head_;
};

}  // namespace attnkit::gpu::sm90
