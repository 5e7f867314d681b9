// Merges partial results, 64 rows at a time. A part's share of a row is w = exp(its lse - the
// merged lse). In place of its lse, a part may hold the terms of it, along a fourth axis.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <vector>

#include "core/attention/problem.h"
#include "cpu/kernels.h"
#include "cpu/lse.h"

namespace attnkit::cpu {

/// Up to 64 consecutive rows, with every part's share of them.
class RowShares {
 public:
  explicit RowShares(std::size_t max_parts) : shares_(max_parts), terms_(max_parts) {}

  void start(std::span<const Partial> parts, std::int64_t first_row) {
    parts_ = parts;
    const TensorView& shape = parts_.front().out;
    rows_ = static_cast<int>(std::min<std::int64_t>(kTileSize, row_count(shape) - first_row));
    for (int row = 0; row < rows_; ++row) {
      indices_[row] = row_index(shape, first_row + row);
      weigh(row);
    }
  }

  [[nodiscard]] int rows() const { return rows_; }
  [[nodiscard]] const Index& index_of(int row) const { return indices_[row]; }
  [[nodiscard]] LseTerms<double> lse(int row) const { return lse_[row]; }
  [[nodiscard]] double share(std::size_t part, int row) const { return shares_[part].at[row]; }

  /// Up to 64 elements of each row, from `first` on.
  [[nodiscard]] ArrayRows rows_in(const TensorView& array, std::int64_t first) const {
    return rows_at(array, rows_, std::min<std::int64_t>(kTileSize, array.shape[3] - first),
                   [&](int row) {
                     Index index = indices_[row];
                     index[3] = first;
                     return index;
                   });
  }

  /// The same, with zeros where `part` has no share: such rows may hold anything.
  [[nodiscard]] ArrayRows shared_rows_in(const TensorView& array, std::int64_t first,
                                         std::size_t part) const {
    ArrayRows rows = rows_in(array, first);
    for (int row = 0; row < rows_; ++row) {
      if (share(part, row) == 0) rows.starts[row] = nullptr;
    }
    return rows;
  }

 private:
  static constexpr double kEmpty = -std::numeric_limits<double>::infinity();

  [[nodiscard]] LseTerms<double> terms_in(const TensorView& lse, int row) const {
    if (lse.rank == 3) return {read_at<double>(lse, indices_[row]), 0};
    const auto terms = read_terms<double>(lse, indices_[row]);
    return terms.rest == kEmpty ? LseTerms<double>{kEmpty, 0} : terms;
  }

  void weigh(int row) {
    double max = kEmpty, sum = 0;
    for (std::size_t part = 0; part < parts_.size(); ++part) {
      terms_[part] = terms_in(parts_[part].lse, row);
      max = std::max(max, terms_[part].max);
    }
    for (std::size_t part = 0; part < parts_.size(); ++part) {
      const auto [own_max, rest] = terms_[part];
      sum += shares_[part].at[row] = own_max == kEmpty ? 0 : std::exp((own_max - max) + rest);
    }
    for (PerRow<double>& shares : std::span(shares_).first(parts_.size())) {
      shares.at[row] /= sum == 0 ? 1 : sum;
    }
    lse_[row] = {max, std::log(sum)};
  }

  std::array<LseTerms<double>, kTileSize> lse_{};
  std::span<const Partial> parts_;
  std::vector<PerRow<double>> shares_;
  std::vector<LseTerms<double>> terms_;  ///< of one row
  std::array<Index, kTileSize> indices_{};
  int rows_ = 0;
};

/// Only the constructor allocates.
template <class T>
class MergeWorker {
 public:
  MergeWorker(std::size_t max_parts, const TileKernels<T>& kernels)
      : shares_(max_parts), kernels_(kernels), dots_(max_parts) {}

  /// Reads each piece of every part before writing that piece, so `merged` may be one of the parts.
  void merge(std::span<const Partial> parts, std::int64_t first_row, const ForwardArrays& merged) {
    shares_.start(parts, first_row);
    Tile<T>&sums = tiles_[0], &terms = tiles_[1];
    for (std::int64_t first = 0; first < merged.out.shape[3]; first += kTileSize) {
      const ArrayRows out = shares_.rows_in(merged.out, first);
      std::memset(&sums, 0, out.count * sizeof(sums.at[0]));
      for (std::size_t part = 0; part < parts.size(); ++part) {
        kernels_.load_rows(shares_.shared_rows_in(parts[part].out, first, part), 1, &terms);
        for (int row = 0; row < out.count; ++row) {
          const auto share = static_cast<T>(shares_.share(part, row));
          for (int d = 0; d < out.length; ++d) sums.at[row][d] += share * terms.at[row][d];
        }
      }
      kernels_.store_rows(&sums, out);
    }
    for (int row = 0; row < shares_.rows(); ++row) {
      write_lse<T>(merged, shares_.index_of(row), shares_.lse(row));
    }
  }

  /// With g = d_out . out for each part: its d_out is w d_out, and its d_lse is
  /// w (g - the weighted mean of g + d_lse).
  void differentiate(std::span<const Partial> parts, std::int64_t first_row,
                     const Partial& d_merged, std::span<const Partial> d_parts) {
    shares_.start(parts, first_row);
    for (std::size_t part = 0; part < parts.size(); ++part) {
      dots_[part] = {};
      for (std::int64_t first = 0; first < d_merged.out.shape[3]; first += kTileSize) {
        differentiate_out(part, first, parts[part].out, d_merged.out, d_parts[part].out);
      }
    }
    for (int row = 0; row < shares_.rows(); ++row) {
      auto common = read_at<double>(d_merged.lse, shares_.index_of(row));
      for (std::size_t part = 0; part < parts.size(); ++part) {
        common -= shares_.share(part, row) * dots_[part].at[row];
      }
      for (std::size_t part = 0; part < parts.size(); ++part) {
        const double share = shares_.share(part, row);
        write_at(d_parts[part].lse, shares_.index_of(row),
                 share == 0 ? 0 : share * (dots_[part].at[row] + common));
      }
    }
  }

 private:
  void differentiate_out(std::size_t part, std::int64_t first, const TensorView& out,
                         const TensorView& d_merged, const TensorView& d_part) {
    Tile<T>&gradients = tiles_[0], &outs = tiles_[1];
    const ArrayRows upstream = shares_.shared_rows_in(d_merged, first, part);
    kernels_.load_columns(upstream, 1, &gradients);
    kernels_.load_columns(shares_.shared_rows_in(out, first, part), 1, &outs);
    PerRow<T> dots, factors{};
    kernels_.dot_columns(&gradients, &outs, upstream.length, upstream.count, dots);
    for (int row = 0; row < upstream.count; ++row) {
      dots_[part].at[row] += dots.at[row];
      factors.at[row] = static_cast<T>(shares_.share(part, row));
    }
    kernels_.store_columns(&gradients, factors, shares_.rows_in(d_part, first));
  }

  RowShares shares_;
  const TileKernels<T>& kernels_;
  std::vector<PerRow<double>> dots_;
  Buffer<Tile<T>> tiles_ = allocate<Tile<T>>(2);
};

}  // namespace attnkit::cpu
