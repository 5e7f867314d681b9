// Joins attention results over disjoint sets of keys into the result over their union.
#pragma once

#include <span>

#include "attnkit/context.h"
#include "attnkit/tensor.h"

namespace attnkit {

/// `out` is [..., dim] and `lse` is [...]. Output 0 with lse -inf is the merge's identity.
struct Partial {
  TensorView out, lse;
};

void merge(std::span<const Partial> parts, const Partial& merged, const Context& context = {});

/// Fills `d_parts` with the gradients of `parts`, given the gradients `d_merged` of their merge.
void merge_backward(std::span<const Partial> parts, const Partial& d_merged,
                    std::span<const Partial> d_parts, const Context& context = {});

}  // namespace attnkit
