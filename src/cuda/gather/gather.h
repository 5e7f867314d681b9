// Attention over the keys that each query selects: what its kernels are told, and their set-up.
#pragma once

#include <cstdint>

#include "cuda/decode/decode.h"
#include "cuda/gather/choice.h"
#include "cuda/gather/key_sums.h"
#include "cuda/gather/lists.h"
#include "cuda/softmax/statistics.h"

namespace attnkit::gpu {

enum class Stored : std::uint8_t { kLikeQueries, kFp8, kScaledRows };

/// Where the backward leaves P and dS of each step, for the kernel that scatters dk and dv.
struct SavedSteps {
  int* counts = nullptr;   ///< [lists]
  int* slots = nullptr;    ///< [lists, capacity, 64]
  void* scores = nullptr;  ///< [lists, capacity, 2, rows, 64]: dS, then P
  int capacity = 0, rows = 0;
};

/// The tiles of the backward's StatisticsTable.
inline constexpr int kStatisticsRows = 64;

/// As TileStatistics has them.
struct RowStatistics {
  float lse, delta, max;
};

struct GatherParams {
  Lists lists;
  Rows q, k, v;
  Rows out;                             ///< dq in the backward
  std::int64_t k_step = 1, v_step = 1;  ///< between columns
  Stored stored = Stored::kLikeQueries;
  ScoreModifiers modifiers;
  const int* only_if = nullptr;  ///< see ForwardArrays
  int* next_work = nullptr;      ///< the first of three counters at 0, which the kernel leaves so

  RowResults results;
  TermRows terms;
  HeadValues sinks;
  HeadScale k_scale, v_scale;
  PartialResults partials;  ///< a slot for each part of each list, if there is more than one

  Rows d_out;
  StatisticsTable statistics;
  SavedSteps saved;
  KeySums d_bias;
  ScoreArray d_bias_rows;  ///< the strides of its rows

  [[nodiscard]] ATTNKIT_HOST_DEVICE int works() const {
    return only_if == nullptr || *only_if != 0 ? lists.works() : 0;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE std::int64_t partial_row(const ListWork& work, int row) const {
    return (std::int64_t{work.list - lists.range.begin} * lists.parts + work.part) * partials.rows +
           work.first_row + row;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE RowStatistics statistics_of(const Sequence& sequence, int token,
                                                                int head) const {
    const auto& tile = statistics.tile<kStatisticsRows>(statistics.index_of(sequence, head, token));
    const int at = token % kStatisticsRows;
    return {tile.lse[at], tile.delta[at], tile.maxima.exist != 0 ? tile.maxima.values[at] : 0.0F};
  }
};

/// All that the set-up needs to know about a family's kernels.
struct GatherKernel {
  GatherStep step;
  int works_per_multiprocessor;
  /// `k` and `v` are the arrays that `params` addresses.
  void (*forward)(const GatherParams& params, DType dtype, const TensorView& k, const TensorView& v,
                  Queue& queue);
  bool any_layout = false;    ///< of k and v, or else they have aligned rows
  bool makes_logits = false;  ///< see `allocate_statistics`
};

void gather_forward(const GatherKernel& kernel, const AttentionProblem& problem,
                    const ForwardArrays& arrays, Queue& queue);

/// Checks and appends first.
void gather_forward(const GatherKernel& kernel, const CacheProblem& problem,
                    const ForwardArrays& arrays, Queue& queue);

/// The lists of a call, in one part each, and its arrays. The rows of q are contiguous.
GatherParams gather_params(int rows_per_work, const AttentionProblem& problem,
                           const SelectionSizes& sizes, const SequenceTable& sequences,
                           Queue& queue);

/// Lets neighbouring tokens share their lists, where that pays.
void share_lists(const GatherStep& step, const AttentionProblem& problem,
                 const SelectionSizes& sizes, Lists& lists, Queue& queue);

void unite_selections(const Lists& lists, Queue& queue);

/// What both families' backwards do before and after their kernels.
class GatherBackward {
 public:
  /// If dk and dv `have_a_start`, the kernels' sums are added to what they hold.
  GatherBackward(const GatherKernel& kernel, const AttentionProblem& problem,
                 const SelectionSizes& sizes, const BackwardArrays& arrays, bool have_a_start,
                 Queue& queue);

  /// `add(params, dk, dv)` writes dq and adds to the sums, which are the same if the call wants dv
  /// in dk. A deterministic call takes it twice.
  void run(KeySums::Layout layout,
           const std::function<void(const GatherParams&, const KeySums&, const KeySums&)>& add);

  [[nodiscard]] const AttentionProblem& problem() const { return problem_; }
  [[nodiscard]] const Lists& lists() const { return params_.lists; }

 private:
  AttentionProblem problem_;  ///< with the arrays that the kernels read
  const BackwardArrays& arrays_;
  BackwardArrays used_;
  bool have_a_start_;
  Queue& queue_;
  GatherParams params_;
};

void merge_lists(const GatherParams& params, DType dtype, Queue& queue);

}  // namespace attnkit::gpu
