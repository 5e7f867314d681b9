// A row of a work's tile, which is one head of one token.
#pragma once

#include "cuda/gather/lists.h"
#include "cuda/ptx/fragment.cuh"

namespace attnkit::gpu {

class WorkRow {
 public:
  /// `token` and `head` count from the work's first.
  ATTNKIT_DEVICE WorkRow(const ListWork& work, int token, int head)
      : work_(work), token_(token), head_(head) {}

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
  const ListWork& work_;
  int token_, head_;
};

}  // namespace attnkit::gpu
