// A checked, normalised call of the indexer.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/attention/problem.h"
#include "core/elements.h"

namespace attnkit {

struct TopKeysProblem {
  /// It has one head of keys and no values, and its only mask is a band with no lower edge.
  AttentionProblem attention;
  TensorView weights;  ///< [batch, seq, heads, 1]
  int count = 0;
};

template <class Real>
using RankOf = std::conditional_t<sizeof(Real) == 4, std::uint32_t, std::uint64_t>;

/// An integer that orders as the score does. The two zeros are equal, and NaN is highest.
template <class Real>
ATTNKIT_HOST_DEVICE RankOf<Real> rank_of(Real score) {
  using Rank = RankOf<Real>;
  constexpr int kSignBit = 8 * sizeof(Rank) - 1;
  const auto bits = bits_as<Rank>(score + 0);  // -0 becomes 0
  // Masks in place of branches, which would keep a GPU from overlapping several tokens' sums.
  const Rank if_negative = -(bits >> kSignBit), if_nan = -Rank{std::isnan(score)};
  return (bits ^ (if_negative | Rank{1} << kSignBit)) | if_nan;
}

}  // namespace attnkit
