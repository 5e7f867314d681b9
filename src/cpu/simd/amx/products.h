// Attention's matrix products on the tile registers: bf16 operands, fp32 sums.
#pragma once

#include "cpu/simd/amx/operands.h"
#include "cpu/simd/amx/registers.h"
#include "cpu/simd/products.h"

namespace attnkit::cpu::amx {

inline constexpr int kSumStride = kTileSize * sizeof(float);

/// Calls `visit<n>()` for the registers that hold sums, 0 to 3. The others hold operands.
template <class Visit>
ATTNKIT_INLINE void for_each_sum(Visit visit) {
  visit.template operator()<0>();
  visit.template operator()<1>();
  visit.template operator()<2>();
  visit.template operator()<3>();
}

/// 32 keys by 32 rows, which takes the fewest loads for a sum of any depth. A cell's keys serve
/// every panel of a block, so the panels' columns stream past them.
ATTNKIT_INLINE void dot_square(const Tile<float>* keys, const Tile<float>* columns, int dim,
                               int key, int row, Tile<float>& scores) {
  for_each_sum([]<int kSum>() { tmm::clear<kSum>(); });
  for (int d = 0; d < dim; d += kStep) {
    const int part = d / kTileSize, step = d % kTileSize / kStep;
    const Line* left = &operand_in(keys[part], Over::kDim).at[step][key];
    const Line* right = &operand_in(columns[part], Over::kDim).at[step][row];
    tmm::load<4>(left);
    tmm::stream<6>(right);
    tmm::multiply_add<0, 4, 6>();
    tmm::stream<7>(right + kLines);
    tmm::multiply_add<1, 4, 7>();
    tmm::load<5>(left + kLines);
    tmm::multiply_add<2, 5, 6>();
    tmm::multiply_add<3, 5, 7>();
  }
  for_each_sum([&]<int kSum>() {
    tmm::store<kSum>(&scores.at[key + kSum / 2 * kLines][row + kSum % 2 * kLines], kSumStride);
  });
}

/// sums += left * right, in strips of 16 by 64. With at most two steps to sum, moving the sums
/// takes most of the time; in a strip, each register's load overlaps the previous one's products.
ATTNKIT_INLINE void accumulate(const Operand& left, const Operand& right, Range height, Range depth,
                               int width, Tile<float>& sums) {
  const int step = depth.begin / kStep;
  const bool two_steps = whole_steps(depth).size() > kStep;
  for (int i = height.begin / kLines * kLines; i < height.end; i += kLines) {
    tmm::load<4>(&left.at[step][i]);
    if (two_steps) tmm::load<5>(&left.at[1][i]);
    for_each_sum([&]<int kSum, int kColumn = kSum * kLines>() {
      if (kColumn >= width) return;
      tmm::load<kSum>(&sums.at[i][kColumn], kSumStride);
      tmm::load<6>(&right.at[step][kColumn]);
      tmm::multiply_add<kSum, 4, 6>();
      if (!two_steps) return;
      tmm::load<7>(&right.at[1][kColumn]);
      tmm::multiply_add<kSum, 5, 7>();
    });
    for_each_sum([&]<int kSum, int kColumn = kSum * kLines>() {
      if (kColumn < width) tmm::store<kSum>(&sums.at[i][kColumn], kSumStride);
    });
  }
}

inline void dot_keys(const Tile<float>* keys, const Tile<float>* columns, int dim,
                     const Extent& extent, Tile<float>& scores) {
  for (int key = whole_steps(extent.keys).begin; key < extent.keys.end; key += kStep) {
    for (int row = 0; row < extent.rows; row += kStep) {
      dot_square(keys, columns, dim, key, row, scores);
    }
  }
}

/// Only the same instruction rounds in the same way, so this takes the diagonal of a product.
inline void dot_own_rows(const ArrayRows& rows, const Tile<float>* columns, Tile<float>* scratch,
                         PerRow<float>& dots) {
  Tile<float> products;
  pack_over_dim<Side::kLeft>(rows, scratch);
  dot_keys(scratch, columns, rows.length, {{0, rows.count}, rows.count}, products);
  for (int row = 0; row < rows.count; ++row) dots.at[row] = products.at[row][row];
}

/// Far into a row most factors are 1, as its maximum seldom moves.
ATTNKIT_INLINE void rescale_columns(Tile<float>* columns, int dim, int rows,
                                    const PerRow<float>& factors) {
  for (int row = 0; row < rows; row += kLanes<float>) {
    const Vec<float> factor = load(&factors.at[row]);
    if (_mm512_cmpneq_ps_mask(factor, splat(1.0F)) == 0) continue;
    for (int d = 0; d < dim; ++d) {
      float* at = &columns[d / kTileSize].at[d % kTileSize][row];
      store(at, load(at) * factor);
    }
  }
}

inline void sum_over_keys(const Tile<float>& weights, const Tile<float>* values, int dim,
                          const Extent& extent, const PerRow<float>& rescale,
                          Tile<float>* columns) {
  Operand packed;
  pack_weights_over_keys(weights, extent, packed);
  rescale_columns(columns, dim, extent.rows, rescale);
  for (int part = 0; part < tiles_for(dim); ++part) {
    accumulate(operand_in(values[part], Over::kRows), packed, part_of(dim, part), extent.keys,
               extent.rows, columns[part]);
  }
}

inline void sum_over_rows(const Tile<float>& weights, const Tile<float>* rows, int dim,
                          const Extent& extent, Tile<float>* sums) {
  Operand packed;
  pack_weights_over_rows(weights, extent, packed);
  for (int part = 0; part < tiles_for(dim); ++part) {
    accumulate(packed, operand_in(rows[part], Over::kRows), extent.keys, {0, extent.rows},
               part_of(dim, part).end, sums[part]);
  }
}

}  // namespace attnkit::cpu::amx
