#include "cuda/schedule/workload.h"

#include "core/attention/dropout.h"
#include "cuda/ops/arrays.h"
#include "cuda/ops/packing.h"

namespace attnkit::gpu {
namespace {

Features kind_of_bias(const AttentionProblem& problem) {
  const TensorView& bias = *problem.bias;
  if (bias.strides[2] == 0) return Features::kKeyBias;
  if (bias.dtype != problem.q.dtype || bias.strides[3] != 1) return Features::kStridedBias;
  // A copy with aligned rows pays where several heads or sequences read it.
  const bool is_shared = (bias.strides[0] == 0 && problem.sequences() > 1) ||
                         (bias.strides[1] == 0 && problem.heads() > 1);
  const bool is_worth_a_copy = is_shared && bias.strides[2] >= bias.shape[3];
  return has_aligned_rows(bias) || is_worth_a_copy ? Features::kBias : Features::kStridedBias;
}

double last_factor(const AttentionProblem& problem) {
  if (problem.bias || problem.alibi_slopes) return 1.0;
  return problem.softcap != 0.0 ? problem.softcap : problem.scale;
}

}  // namespace

ScoreModifiers modifiers_of(const AttentionProblem& problem, Queue& queue) {
  OptionalTensor bias = problem.bias;
  if (bias && converts_bias(problem)) {
    const TensorView converted = queue.scratch_like(*bias, DType::kFloat32);
    copy_or_sum(converted, *bias, queue);
    bias = converted;
  }
  const Dropout& dropout = problem.dropout;
  return {.features = features_of(problem),
          .scale = static_cast<float>(problem.scale),
          .softcap = static_cast<float>(problem.softcap),
          .alibi_slopes = ScoreArray::of(problem.alibi_slopes),
          .bias = ScoreArray::of(bias),
          .dropout_threshold = dropout_threshold(dropout.probability),
          .dropout_rescale = static_cast<float>(1.0 / (1.0 - dropout.probability)),
          .seed = dropout.seed,
          .seed_offset = dropout.seed_offset};
}

bool converts_bias(const AttentionProblem& problem) {
  return problem.bias && problem.bias->dtype != DType::kFloat32 &&
         problem.bias->dtype != problem.q.dtype;
}

Features features_of(const AttentionProblem& problem) {
  using enum Features;
  const auto when = [](bool holds, Features part) { return holds ? part : kPlain; };
  return when(!problem.mask.empty(), kMasked) | when(problem.softcap != 0.0, kSoftcap) |
         when(problem.alibi_slopes.has_value(), kAlibi) |
         when(problem.dropout.probability != 0.0, kDropout) |
         (problem.bias ? kind_of_bias(problem) : kPlain) |
         when(last_factor(problem) < kSmallestUnit, kTinyUnit);
}

float unit_of(const AttentionProblem& problem) {
  const double factor = last_factor(problem);
  return factor < kSmallestUnit ? 1.0F : static_cast<float>(factor);
}

std::int64_t backward_bytes_per_head(const AttentionProblem& problem) {
  return std::int64_t{problem.mean_q_len()} * (6 * problem.qk_dim() + 2 * problem.v_dim());
}

Workload make_workload(const AttentionProblem& problem, const SequenceTable& sequences,
                       TileShape shape, Queue& queue, const int* only_if) {
  return {.sequences = sequences,
          .schedule = {},
          .group = problem.heads() / problem.kv_heads(),
          .modifiers = modifiers_of(problem, queue),
          .mask = plan_tiles(problem, sequences, shape, queue, only_if),
          .only_if = only_if};
}

void schedule_workload(Workload& workload, const AttentionProblem& problem, const Tiling& tiling,
                       Queue& queue) {
  const SequenceTable& sequences = workload.sequences;
  const bool packed = problem.packing.has_value();
  const bool keeps_queries = tiling.kept == Axis::kQueries;
  const int length = length_of(sequences.extent, tiling.kept);
  const int blocks = queue.info().multiprocessors * tiling.blocks_per_multiprocessor;

  Schedule schedule;
  schedule.heads = problem.heads() / workload.heads_per_work << workload.part_bits;
  schedule.lines = schedule.heads * problem.batch();
  schedule.tile_rows = tiling.kept_rows;
  schedule.tiles_per_line =
      TileSlots::of(packed ? sequences.count : 1, packed, tiling.kept, length, tiling.kept_rows)
          .count;
  schedule.last_tile_first = keeps_queries;
  if (tiling.may_overhang && !packed && !workload.mask.exists()) {
    constexpr int kWarpgroupRows = 64;
    schedule.overhang = round_up(length, tiling.kept_rows) - round_up(length, kWarpgroupRows);
  }

  const bool uneven = packed || !problem.band.hides_nothing() || workload.mask.exists();
  const auto lines_for = [&](int works) {
    return min_of(ceil_div(works, max_of(schedule.tiles_per_line, 1)), schedule.lines);
  };
  // Tiles that add in order must start apart, or each would wait for the one before it.
  // But a section's queries should stay in L2, unless many tiles read them at once.
  const auto lines_in_l2 = static_cast<int>(
      queue.info().l2_bytes / 4 / backward_bytes_per_head(problem) / workload.heads_per_work);
  const int lines_apart =
      tiling.ordered_sums ? min_of(lines_for(8 * blocks), max_of(lines_in_l2, ceil_div(blocks, 8)))
                          : 0;
  schedule.lines_per_section = max_of(lines_apart, keeps_queries ? workload.group : 1);
  // Heads that share a bias read it from L2, for as long as their own arrays stay there too.
  if (has_any(workload.modifiers.features, Features::kBias) &&
      workload.modifiers.bias.head_stride == 0) {
    schedule.lines_per_section =
        max_of(schedule.lines_per_section, min_of(2 * lines_in_l2, schedule.heads));
  }
  if (uneven) {
    // Longest-first evens out a triangle once each block has two tiles, and sequences of any
    // lengths at four. More help under a mask, for as long as the forward's keys stay in L2.
    const std::int64_t key_bytes = std::int64_t{problem.k_len()} *
                                   (problem.qk_dim() + problem.v_dim()) * size_of(problem.q.dtype);
    const std::int64_t lines_of_keys_in_l2 =
        queue.info().l2_bytes / 2 / max_of<std::int64_t>(key_bytes, 1) * workload.group;
    const int least = lines_for((packed ? 4 : 2) * blocks),
              most = keeps_queries ? lines_for(8 * blocks) : least;
    schedule.closing_lines =
        static_cast<int>(clamp_to<std::int64_t>(lines_of_keys_in_l2, least, most));
  }
  schedule.closing_lines = max_of(schedule.closing_lines, lines_apart);
  // Many masks show their first keys to every query, which makes that tile by far the longest.
  schedule.opens_with_first_tiles = !keeps_queries && workload.mask.exists();

  if (packed) {
    order_packed_tiles(schedule, sequences, tiling.kept, queue);
  } else if (tiling.zeroed_counter != nullptr) {
    schedule.next_number = tiling.zeroed_counter;
  } else if (tiling.persistent && std::int64_t{schedule.lines} * schedule.tiles_per_line > blocks) {
    // Even equal works are claimed, as another kernel may hold some multiprocessors.
    schedule.next_number = queue.counters(1);
  }
  workload.schedule = schedule;
}

}  // namespace attnkit::gpu
