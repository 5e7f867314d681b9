// Attention's forward pass, over plain arrays or a cache.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "cpu/cache.h"
#include "cpu/forward_worker.h"
#include "cpu/merge_worker.h"
#include "cpu/operations.h"

namespace attnkit::cpu {
namespace {

/// A sequence's result for each strip of its keys, to be merged. Each holds the terms of its lse,
/// so that the merge still weighs them rightly when the scores are huge.
class StripResults {
 public:
  StripResults(int strips, const TensorView& out, DType dtype)
      : outs_(stacked(out, strips), dtype),
        terms_(terms_like(outs_.view(), dtype)),
        maxima_(slice(outs_.view(), 3, 0, 1), dtype) {
    for (int at = 0; at < strips; ++at) {
      parts_.push_back({slice(outs_.view(), 0, at, at + 1), slice(terms_.view(), 0, at, at + 1)});
    }
  }

  [[nodiscard]] std::span<const Partial> parts() const { return parts_; }

  [[nodiscard]] ForwardArrays of(int strip) const {
    return {.out = parts_[strip].out,
            .max_logit = slice(maxima_.view(), 0, strip, strip + 1),
            .lse_terms = parts_[strip].lse};
  }

  /// For the rows of one merge task.
  void merge_max_logits(std::int64_t first_row, const TensorView& merged) const {
    const TensorView& shape = parts_.front().out;
    for (auto row = first_row; row < std::min(first_row + kTileSize, row_count(shape)); ++row) {
      const Index index = row_index(shape, row);
      double max = -std::numeric_limits<double>::infinity();
      for (int strip = 0; strip < std::ssize(parts_) && !std::isnan(max); ++strip) {
        max = std::max(read_at<double>(maxima_.view(), {strip, index[1], index[2]}), max);
      }
      write_at(merged, index, max);
    }
  }

 private:
  static TensorView stacked(TensorView array, int count) {
    array.shape[0] = count;
    return array;
  }

  TemporaryArray outs_, terms_, maxima_;
  std::vector<Partial> parts_;
};

/// Only the constructor allocates, and it reads no key or value.
template <class T>
class ForwardPass {
 public:
  ForwardPass(const AttentionProblem& problem, const KeySource& source, const PlannedMask& mask,
              Splitting splitting, const ForwardArrays& arrays, const Context& context)
      : arrays_(arrays),
        kernels_(problem),
        sequences_(source.sequences),
        packed_(problem.packing.has_value()),
        // Heads that see different keys stay apart, so that each reads only its own.
        units_(units_of(problem, sequences_, source.gathering,
                        mask.varies_by_head() ? 1 : problem.kv_heads())),
        workers_(context, multiply_adds_of(units_)),
        strip_results_(sequences_.size()) {
    const std::size_t panel_bytes =
        (tiles_for(problem.qk_dim()) + tiles_for(problem.v_dim())) * sizeof(Tile<T>);
    schedule_ = schedule_forward(units_, problem.sequences(), panels_per_block(units_, panel_bytes),
                                 workers_.count(), splitting);
    team_ = workers_.make_team<ForwardWorker<T>>(std::ssize(schedule_.tasks), problem, source,
                                                 mask.program(), kernels_, schedule_.max_panels);
    int most_strips = 1;
    for (const Sequence& sequence : sequences_) {
      const int strips = schedule_.key_strips[sequence.index];
      if (strips == 1) continue;
      most_strips = std::max(most_strips, strips);
      const TensorView out = results_of(sequence).out;
      strip_results_[sequence.index] = std::make_unique<StripResults>(strips, out, kDTypeOf<T>);
      for (std::int64_t row = 0; row < row_count(out); row += kTileSize) {
        merges_.push_back({sequence.index, row});
      }
    }
    mergers_ = workers_.make_team<MergeWorker<T>>(std::ssize(merges_), most_strips, kernels_);
  }

  void run() {
    workers_.for_each(std::ssize(schedule_.tasks), [&](int worker, std::int64_t task) {
      const auto& [block, keys] = schedule_.tasks[task];
      const Sequence& sequence = block.unit->sequence;
      if (keys.count == 1) return team_[worker].run(block, keys, results_of(sequence));
      team_[worker].run(block, keys, strip_results_[sequence.index]->of(keys.index));
    });
    workers_.for_each(std::ssize(merges_), [&](int worker, std::int64_t task) {
      const auto [sequence, first_row] = merges_[task];
      const StripResults& strips = *strip_results_[sequence];
      const ForwardArrays merged = results_of(sequences_[sequence]);
      mergers_[worker].merge(strips.parts(), first_row, merged);
      if (merged.max_logit) strips.merge_max_logits(first_row, *merged.max_logit);
    });
  }

 private:
  struct MergeTask {
    int sequence;
    std::int64_t first_row;
  };

  [[nodiscard]] ForwardArrays results_of(const Sequence& sequence) const {
    const auto part_of = [&](const TensorView& array) {
      return packed_ ? slice(array, 1, sequence.q_begin, sequence.q_begin + sequence.q_len)
                     : slice(array, 0, sequence.index, sequence.index + 1);
    };
    ForwardArrays part{part_of(arrays_.out)};
    if (arrays_.lse_terms) part.lse_terms = part_of(*arrays_.lse_terms);
    for (const auto result : ForwardArrays::kRowResults) {
      if (const auto& array = arrays_.*result) part.*result = part_of(*array);
    }
    return part;
  }

  const ForwardArrays& arrays_;
  CallKernels<T> kernels_;
  std::span<const Sequence> sequences_;
  bool packed_;
  std::vector<Unit> units_;
  Workers workers_;
  ForwardSchedule schedule_;
  std::vector<ForwardWorker<T>> team_;
  std::vector<std::unique_ptr<StripResults>> strip_results_;  ///< null for a sequence left whole
  std::vector<MergeTask> merges_;
  std::vector<MergeWorker<T>> mergers_;
};

}  // namespace

template <class T>
void forward(const AttentionProblem& problem, const ForwardArrays& arrays, const Context& context) {
  const KeySource source(problem);
  const PlannedMask mask(problem, context, source.gathering);
  ForwardPass<T>(problem, source, mask, Splitting::kByTotalWork, arrays, context).run();
}

template <class T>
void append_and_attend(const CacheProblem& problem, const ForwardArrays& arrays,
                       const Context& context) {
  const KeySource source(problem);
  const PlannedMask mask(problem.attention, context, source.gathering);
  check_pages(problem, source, mask);
  const Splitting splitting =
      problem.batch_invariant ? Splitting::kByOwnLength : Splitting::kByTotalWork;
  ForwardPass<T> pass(problem.attention, source, mask, splitting, arrays, context);
  append(problem, source, context);
  pass.run();
}

ATTNKIT_INSTANTIATE(forward)
ATTNKIT_INSTANTIATE(append_and_attend)

}  // namespace attnkit::cpu
