// What forward and backward kernels are both told about a call.
#pragma once

#include <cstdint>

#include "cuda/ops/mask_plan.h"
#include "cuda/schedule/schedule.h"
#include "cuda/softmax/modifiers.h"

namespace attnkit::gpu {

/// A tuned kernel is compiled for each of these, so that a call carries no code for what it does
/// not use.
enum class Features : std::uint8_t {
  kPlain,     ///< a band
  kMasked,    ///< a planned mask
  kModified,  ///< either, with score modifiers or a scale that is not positive
};

struct Workload {
  SequenceTable sequences;
  Schedule schedule;
  int group = 1;  ///< GQA: query heads for each KV head
  /// How many query heads pass by one kept tile. The schedule's heads count such bundles.
  int heads_per_work = 1;
  ScoreModifiers modifiers;
  MaskPlan mask;
  const int* only_if = nullptr;  ///< see ForwardArrays

  [[nodiscard]] ATTNKIT_HOST_DEVICE bool is_wanted() const {
    return only_if == nullptr || *only_if != 0;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE int works() const {
    return is_wanted() ? schedule.lines * schedule.tiles() : 0;
  }

  template <Features kFeatures>
  [[nodiscard]] ATTNKIT_HOST_DEVICE bool planned() const {
    return kFeatures == Features::kMasked || (kFeatures == Features::kModified && mask.exists());
  }

  /// Whether `key` exists and no query sees it.
  template <Features kFeatures>
  [[nodiscard]] ATTNKIT_HOST_DEVICE bool is_unseen(const Sequence& sequence, int kv_head,
                                                   int key) const {
    return (mask.unseen_from(sequence, kv_head, key, planned<kFeatures>()) & 1) != 0;
  }
};

/// How a kernel cuts up a workload.
struct Tiling {
  Axis kept = Axis::kQueries;
  int kept_rows = 0;
  bool ordered_sums = false;  ///< the tiles of a line add to shared sums in order
  bool may_overhang = false;
  /// Makes blocks claim their work in order. When null, a counter is made only if it pays.
  int* zeroed_counter = nullptr;
  int blocks_per_multiprocessor = 1;
  bool persistent = true;  ///< or else each work has a block of its own
};

/// Without modifiers, kernels take the maximum before scaling, and scale hidden scores of -inf.
inline constexpr double kSmallestPlainScale = 1e-30;

Features features_of(const AttentionProblem& problem);

/// Whether the bias has a dtype that the kernels do not read, and is copied to fp32.
bool converts_bias(const AttentionProblem& problem);

ScoreModifiers modifiers_of(const AttentionProblem& problem, Queue& queue);

/// The size of q, d_out and the fp32 sums of dq for one head of an average sequence.
std::int64_t backward_bytes_per_head(const AttentionProblem& problem);

/// Leaves the schedule to `schedule_workload`.
Workload make_workload(const AttentionProblem& problem, const SequenceTable& sequences,
                       TileShape shape, Queue& queue, const int* only_if = nullptr);

void schedule_workload(Workload& workload, const AttentionProblem& problem, const Tiling& tiling,
                       Queue& queue);

}  // namespace attnkit::gpu
