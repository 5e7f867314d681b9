// How the backward cuts a call into works.

#include "cuda/sm90/kernels.h"

namespace attnkit::gpu::sm90 {

namespace {

std::int64_t key_tiles(const AttentionProblem& problem, int rows = kBackwardKeptRows) {
  return std::int64_t{problem.batch()} * problem.heads() * ceil_div(problem.k_len(), rows);
}

/// How many keys the band shows to the middle query of a sequence of mean length.
int keys_of_a_typical_query(const AttentionProblem& problem) {
  const Sequence typical{.q_len = problem.mean_q_len(), .k_len = problem.mean_k_len()};
  return problem.band.keys_of(typical, ceil_div(typical.q_len, 2)).size();
}

/// Whether nearly all tiles of keys meet equally many queries, so that blocks go from one head to
/// the next together. Under a planned mask they drift apart, and the heads' queries outgrow L2.
bool has_narrow_window(const AttentionProblem& problem) {
  return problem.mask.empty() && problem.band.low >= -problem.mean_k_len() / 4;
}

}  // namespace

/// Few keys under many queries, as in cross attention, make too few works to go round. Their
/// queries are then cut into 2^bits parts, if that saves steps on the busiest block.
int query_part_bits(const AttentionProblem& problem, const BackwardTuning& tuning,
                    const DeviceInfo& device) {
  constexpr int kStepsForAWork = 3, kStepsForTheSum = 4;
  const std::int64_t works = key_tiles(problem, tuning.kept_rows(Axis::kKeys));
  if (problem.packing || !problem.mask.empty() || works > 2 * device.multiprocessors) return 0;
  const auto steps = [&](int bits) {
    return ceil_div(works << bits, std::int64_t{device.multiprocessors}) *
               (ceil_div(problem.q_len(), tuning.passing_rows << bits) + kStepsForAWork) +
           (bits > 0 ? kStepsForTheSum : 0);
  };
  int best = 0;
  for (int bits = 1; bits <= 7 && works << bits <= 8 * device.multiprocessors; ++bits) {
    if (10 * steps(bits) < 9 * steps(best)) best = bits;
  }
  return best;
}

/// A line's longest work may outlast two works of every other block, which then claims a third.
int rounding_lag(const AttentionProblem& problem, const Workload& workload,
                 const DeviceInfo& device) {
  // Up to here memory bounds the loop, and leaves the epilogues no bandwidth to spare.
  constexpr int kFewKeys = 160;
  if (keys_of_a_typical_query(problem) <= kFewKeys) return 0;
  if (workload.part_bits > 0) return 0;  // several lines add to each sum
  const Schedule& schedule = workload.schedule;
  const int lag = schedule.lines_per_section * schedule.tiles_per_line + 3 * device.multiprocessors;
  return lag < schedule.lines * schedule.tiles_per_line ? lag : 0;
}

bool passes_in_step(const AttentionProblem& problem) {
  return problem.mask.empty() && problem.band.low <= -problem.k_len();
}

/// A block sums dk and dv over all the query heads of a GQA group in its registers, unless that
/// would leave too little work to go round. Blocks in step take all those heads at each tile, whose
/// queries must then fit L2. Under a window they take one head after another.
int heads_per_key_tile(const AttentionProblem& problem, const DeviceInfo& device) {
  constexpr int kWorksPerBlock = 4;
  if (!passes_in_step(problem) && !has_narrow_window(problem)) return 1;
  const int group = problem.heads() / problem.kv_heads(), blocks = device.multiprocessors;
  const std::int64_t heads_in_l2 = device.l2_bytes / 4 / backward_bytes_per_head(problem);
  int heads = passes_in_step(problem)
                  ? static_cast<int>(clamp_to<std::int64_t>(heads_in_l2, 1, group))
                  : group;

  while (heads > 1 &&
         (group % heads != 0 || key_tiles(problem) / heads / blocks < kWorksPerBlock)) {
    --heads;
  }
  return heads;
}

}  // namespace attnkit::gpu::sm90
