// Merges partial results. A part's share of a row is w = exp(its lse - the merged lse).
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "cpu/arrays.h"
#include "cpu/instruction_set.h"
#include "cpu/operations.h"
#include "cpu/workers.h"

namespace attnkit::cpu {
namespace {

constexpr double kEmpty = -std::numeric_limits<double>::infinity();

/// Up to 64 consecutive rows, with every part's share of them.
class RowShares {
 public:
  explicit RowShares(std::span<const Partial> parts) : parts_(parts), shares_(parts.size()) {}

  void start(std::int64_t first_row) {
    const TensorView& shape = parts_.front().out;
    rows_ = static_cast<int>(std::min<std::int64_t>(kTileSize, row_count(shape) - first_row));
    for (int row = 0; row < rows_; ++row) {
      indices_[row] = row_index(shape, first_row + row);
      weigh(row);
    }
  }

  [[nodiscard]] int rows() const { return rows_; }
  [[nodiscard]] const Index& index_of(int row) const { return indices_[row]; }
  [[nodiscard]] double lse(int row) const { return lse_.at[row]; }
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
  void weigh(int row) {
    double max = kEmpty, sum = 0;
    for (std::size_t part = 0; part < parts_.size(); ++part) {
      shares_[part].at[row] = read_at<double>(parts_[part].lse, indices_[row]);
      max = std::max(max, shares_[part].at[row]);
    }
    for (PerRow<double>& shares : shares_) {
      sum += shares.at[row] = shares.at[row] == kEmpty ? 0 : std::exp(shares.at[row] - max);
    }
    for (PerRow<double>& shares : shares_) shares.at[row] /= sum == 0 ? 1 : sum;
    lse_.at[row] = max + std::log(sum);
  }

  PerRow<double> lse_{};
  std::span<const Partial> parts_;
  std::vector<PerRow<double>> shares_;
  std::array<Index, kTileSize> indices_{};
  int rows_ = 0;
};

template <class T>
class MergeWorker {
 public:
  MergeWorker(std::span<const Partial> parts, const TileKernels<T>& kernels)
      : shares_(parts), parts_(parts), kernels_(kernels), dots_(parts.size()) {}

  /// Reads each piece of every part before writing that piece, so `merged` may be one of the parts.
  void merge(std::int64_t first_row, const ForwardArrays& merged) {
    shares_.start(first_row);
    Tile<T>&sums = tiles_[0], &terms = tiles_[1];
    for (std::int64_t first = 0; first < merged.out.shape[3]; first += kTileSize) {
      const ArrayRows out = shares_.rows_in(merged.out, first);
      std::memset(&sums, 0, out.count * sizeof(sums.at[0]));
      for (std::size_t part = 0; part < parts_.size(); ++part) {
        kernels_.load_rows(shares_.shared_rows_in(parts_[part].out, first, part), 1, &terms);
        for (int row = 0; row < out.count; ++row) {
          const auto share = static_cast<T>(shares_.share(part, row));
          for (int d = 0; d < out.length; ++d) sums.at[row][d] += share * terms.at[row][d];
        }
      }
      kernels_.store_rows(&sums, out);
    }
    for (int row = 0; merged.lse && row < shares_.rows(); ++row) {
      write_at(*merged.lse, shares_.index_of(row), shares_.lse(row));
    }
  }

  /// With g = d_out . out for each part: its d_out is w d_out, and its d_lse is
  /// w (g - the weighted mean of g + d_lse).
  void differentiate(std::int64_t first_row, const Partial& d_merged,
                     std::span<const Partial> d_parts) {
    shares_.start(first_row);
    for (std::size_t part = 0; part < parts_.size(); ++part) {
      dots_[part] = {};
      for (std::int64_t first = 0; first < d_merged.out.shape[3]; first += kTileSize) {
        differentiate_out(part, first, d_merged.out, d_parts[part].out);
      }
    }
    for (int row = 0; row < shares_.rows(); ++row) {
      auto common = read_at<double>(d_merged.lse, shares_.index_of(row));
      for (std::size_t part = 0; part < parts_.size(); ++part) {
        common -= shares_.share(part, row) * dots_[part].at[row];
      }
      for (std::size_t part = 0; part < parts_.size(); ++part) {
        const double share = shares_.share(part, row);
        write_at(d_parts[part].lse, shares_.index_of(row),
                 share == 0 ? 0 : share * (dots_[part].at[row] + common));
      }
    }
  }

 private:
  void differentiate_out(std::size_t part, std::int64_t first, const TensorView& d_merged,
                         const TensorView& d_part) {
    Tile<T>&gradients = tiles_[0], &outs = tiles_[1];
    const ArrayRows upstream = shares_.shared_rows_in(d_merged, first, part);
    kernels_.load_columns(upstream, 1, &gradients);
    kernels_.load_columns(shares_.shared_rows_in(parts_[part].out, first, part), 1, &outs);
    PerRow<T> dots, factors{};
    kernels_.dot_columns(&gradients, &outs, upstream.length, upstream.count, dots);
    for (int row = 0; row < upstream.count; ++row) {
      dots_[part].at[row] += dots.at[row];
      factors.at[row] = static_cast<T>(shares_.share(part, row));
    }
    kernels_.store_columns(&gradients, factors, shares_.rows_in(d_part, first));
  }

  RowShares shares_;
  std::span<const Partial> parts_;
  const TileKernels<T>& kernels_;
  std::vector<PerRow<double>> dots_;
  Buffer<Tile<T>> tiles_ = allocate<Tile<T>>(2);
};

/// Calls `run(worker, first_row)` for every 64 rows.
template <class T, class Run>
void for_each_row_set(std::span<const Partial> parts, const Context& context, Run run) {
  const TileKernels<T>& kernels = chosen_kernels<T>();
  const TensorView& shape = parts.front().out;
  const auto workers = Workers::for_elements(context, shape.elements() * std::ssize(parts));
  const std::int64_t tasks = ceil_div(row_count(shape), kTileSize);
  auto team = workers.make_team<MergeWorker<T>>(tasks, parts, kernels);
  workers.for_each(tasks,
                   [&](int worker, std::int64_t task) { run(team[worker], task * kTileSize); });
}

}  // namespace

template <class T>
void merge(std::span<const Partial> parts, const ForwardArrays& merged, const Context& context) {
  for_each_row_set<T>(parts, context, [&](MergeWorker<T>& worker, std::int64_t first_row) {
    worker.merge(first_row, merged);
  });
}

template <class T>
void merge_backward(std::span<const Partial> parts, const Partial& d_merged,
                    std::span<const Partial> d_parts, const Context& context) {
  for_each_row_set<T>(parts, context, [&](MergeWorker<T>& worker, std::int64_t first_row) {
    worker.differentiate(first_row, d_merged, d_parts);
  });
}

template void merge<float>(std::span<const Partial>, const ForwardArrays&, const Context&);
template void merge<double>(std::span<const Partial>, const ForwardArrays&, const Context&);
template void merge_backward<float>(std::span<const Partial>, const Partial&,
                                    std::span<const Partial>, const Context&);
template void merge_backward<double>(std::span<const Partial>, const Partial&,
                                     std::span<const Partial>, const Context&);

}  // namespace attnkit::cpu
