// The kernel that makes a mask's plan, in phases that each read what the one before wrote.
#pragma once

#include <array>
#include <cstdint>

#include "core/mask/tables.h"
#include "cuda/ops/mask_plan.h"

namespace attnkit::gpu {

/// The phases before these are the passes of the table jobs. The first also clears what the later
/// ones add to.
enum PlannerPhase : std::uint8_t {
  kListByQuery = TableJob::kMostPasses,
  kListByKey,
  kPlannerPhases
};

struct PlannerParams {
  static constexpr int kMostJobs = 3;  ///< a kernel takes 4 KB of parameters

  std::array<TableJob, kMostJobs> jobs;
  int job_count = 0;

  MaskPlan plan;
  SequenceTable sequences;
  int heads = 0;  ///< that have lists of their own; 0 to fill tables alone
  int group = 1;
  std::int64_t seen_words = 0;
  /// For each word of keys, the words of queries among which all are that meet it. It bounds the
  /// search for the lists by key, and has no slots if they are not wanted.
  Range* watchers = nullptr;
  TileSlots key_words;
  const int* only_if = nullptr;
};

void launch_planner(const PlannerParams& params, Queue& queue);

}  // namespace attnkit::gpu
