// What forward and backward kernels are both told about a call.
#pragma once

#include <cstdint>

#include "cuda/ops/mask_plan.h"
#include "cuda/schedule/schedule.h"
#include "cuda/softmax/modifiers.h"

namespace attnkit::gpu {

struct Workload {
  SequenceTable sequences;
  Schedule schedule;
  int group = 1;  ///< GQA: query heads for each KV head
  /// How many query heads pass by one kept tile. The schedule's heads count such bundles.
  int heads_per_work = 1;
  /// So many of them take turns at each passing tile. The others follow in further rounds.
  int heads_per_round = 1;
  /// Under a band, the queries that pass by may be cut into 2^bits parts of so many rows. Each is a
  /// work, and counts as one of the schedule's heads.
  int part_bits = 0, part_rows = 2 * kMaxLength;
  ScoreModifiers modifiers;
  MaskPlan mask;
  const int* only_if = nullptr;  ///< see ForwardArrays

  [[nodiscard]] ATTNKIT_HOST_DEVICE bool is_wanted() const {
    return only_if == nullptr || *only_if != 0;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE int works() const {
    return is_wanted() ? schedule.lines * schedule.tiles() : 0;
  }

  /// The first query head of a work that keeps keys.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int first_head(const Work& work) const {
    return (work.head >> part_bits) * heads_per_work;
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE Range queries_of(const Work& work) const {
    const int first = (work.head & ((1 << part_bits) - 1)) * part_rows;
    return {first, first + part_rows};
  }

  template <Features kFeatures>
  [[nodiscard]] ATTNKIT_HOST_DEVICE bool planned() const {
    return kFeatures == Features::kGeneral ? mask.exists() : has_any(kFeatures, Features::kMasked);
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
  /// Makes blocks claim their work in order. When null, only if there is more than one each.
  int* zeroed_counter = nullptr;
  int blocks_per_multiprocessor = 1;
  bool persistent = true;  ///< or else each work has a block of its own
};

Features features_of(const AttentionProblem& problem);

/// The factor that the modifiers leave to the exponential, in kernels that take one.
float unit_of(const AttentionProblem& problem);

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
