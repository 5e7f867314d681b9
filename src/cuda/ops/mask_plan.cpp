// Lays a plan out in memory that is linear in the tokens, and has the planner fill it.
#include "cuda/ops/mask_plan.h"

#include <algorithm>
#include <span>

#include "attnkit/error.h"
#include "core/mask/lowering.h"
#include "cuda/ops/planner.h"
#include "cuda/ops/selections.h"

namespace attnkit::gpu {
namespace {

/// Ranges seldom give a tile more than a few runs, but bits can give it one for every word.
constexpr int kFewestRuns = 8, kTokensPerRun = 2, kRunsPerTokenUnderBits = 4;

class PlanLayout {
 public:
  PlanLayout(const AttentionProblem& problem, const LoweredMask& mask, TileShape shape,
             PlannerParams& params)
      : problem_(problem), mask_(mask), sequences_(sequences_of(problem)), params_(params) {
    params.heads = mask.program.varies_by_head() ? problem.heads() : 1;
    params.group = problem.heads() / problem.kv_heads();
    MaskPlan& plan = params.plan;
    plan.by_query = lists_by(Axis::kQueries, shape.queries);
    plan.by_key = lists_by(Axis::kKeys, shape.keys);
    if (shape.keeps_keys) {
      params.key_words = slots_of(Axis::kKeys, kKeysPerCoverage);
    } else {
      plan.by_key.slots.count = 0;
    }
    plan.seen.slots = slots_of(Axis::kKeys, kKeysPerWord);
    plan.seen.head_stride = mask.program.varies_by_head() ? plan.seen.slots.count : 0;
    params.seen_words = std::int64_t{mask.program.varies_by_head() ? problem.kv_heads() : 1} *
                        plan.seen.slots.count;
  }

  /// Puts the plan's arrays from `memory` on, if that is not null, and returns their size.
  std::int64_t place_at(char* memory) const {
    std::int64_t bytes = 0;
    const auto place = [&]<class T>(T*& array, std::int64_t count) {
      if (memory != nullptr) array = reinterpret_cast<T*>(memory + bytes);
      bytes += round_up(count * std::int64_t{sizeof(T)}, alignof(TileRun));
    };
    const std::int64_t heads = params_.heads;
    for (TileLists* lists : {&params_.plan.by_query, &params_.plan.by_key}) {
      place(lists->runs, heads * lists->slots.count * lists->capacity);
      place(lists->sizes, heads * lists->slots.count);
    }
    place(params_.plan.seen.words, params_.seen_words);
    place(params_.watchers, heads * params_.key_words.count);
    return bytes;
  }

 private:
  [[nodiscard]] TileSlots slots_of(Axis axis, int rows) const {
    const bool shared = !mask_.varies_by_sequence;
    TileSlots slots =
        TileSlots::of(shared ? 1 : sequences_.count, sequences_.packed(), axis,
                      axis == Axis::kQueries ? problem_.q_len() : problem_.k_len(), rows);
    if (shared) slots.per_sequence = 0;
    return slots;
  }

  [[nodiscard]] TileLists lists_by(Axis axis, int rows) const {
    TileLists lists{.slots = slots_of(axis, std::max(rows, kKeysPerCell))};
    lists.head_stride = mask_.program.varies_by_head() ? lists.slots.count : 0;
    const int other_length = axis == Axis::kQueries
                                 ? std::min(sequences_.k_tokens, sequences_.max_k_len)
                                 : std::min(sequences_.q_tokens, sequences_.max_q_len);
    lists.capacity = static_cast<int>(std::min<std::int64_t>(
        ceil_div(other_length, kKeysPerCoverage),
        std::max<std::int64_t>(runs_per_head() / std::max(lists.slots.count, 1), kFewestRuns)));
    return lists;
  }

  /// Bits may also have as much memory for their lists as they take themselves.
  [[nodiscard]] std::int64_t runs_per_head() const {
    const std::int64_t tokens = std::int64_t{std::max(problem_.q_len(), problem_.k_len())} *
                                (mask_.varies_by_sequence ? problem_.batch() : 1);
    const auto has_bits = [](const TableJob& job) { return job.kind >= MaskLeaf::Kind::kBlocks; };
    if (std::ranges::none_of(mask_.jobs, has_bits) && mask_.selections.empty())
      return tokens / kTokensPerRun;
    return tokens * kRunsPerTokenUnderBits +
           static_cast<std::int64_t>(mask_.bytes / sizeof(TileRun)) / params_.heads;
  }

  const AttentionProblem& problem_;
  const LoweredMask& mask_;
  Sequences sequences_;
  PlannerParams& params_;
};

enum class Selections : std::uint8_t { kAsLists, kAsBits };

/// Runs the planner. `lists` is null for the tables alone.
void plan(const AttentionProblem& problem, LoweredMask& mask, const PlanLayout* lists,
          Selections form, PlannerParams& params, Queue& queue) {
  // One allocation, as each costs host time.
  const bool owns_tables = problem.mask_plan.memory == nullptr;
  const auto table_bytes = static_cast<std::int64_t>(owns_tables ? mask.bytes : 0);
  if (const std::int64_t bytes = table_bytes + (lists != nullptr ? lists->place_at(nullptr) : 0)) {
    const auto* keep = table_bytes > 0 ? problem.mask_plan.keep : nullptr;
    auto* memory =
        keep != nullptr ? static_cast<char*>((*keep)(bytes)) : queue.scratch<char>(bytes);
    if (owns_tables) mask.place_at(memory);
    if (lists != nullptr) lists->place_at(memory + table_bytes);
  }
  if (!problem.mask_plan.filled) {
    for (const SelectionJob& job : mask.selections) sort_selections(job, queue);
  }
  if (form == Selections::kAsBits && !mask.selections.empty()) {
    if (problem.packing) throw Unsupported("this kernel takes no selection with cu_seqlens_q");
    const auto allocate = [&](std::int64_t words) { return queue.scratch<std::uint32_t>(words); };
    for (const SelectionBits& bits : mask.turn_selections_into_bits(problem, allocate)) {
      fill_selection_bits(bits, queue);
    }
  }
  params.plan.program = mask.program;

  std::span<const TableJob> jobs = mask.jobs;
  if (problem.mask_plan.filled) jobs = {};
  const auto launch = [&](PlannerParams& next) {
    next.job_count = std::min(static_cast<int>(jobs.size()), int{PlannerParams::kMostJobs});
    std::copy_n(jobs.begin(), next.job_count, next.jobs.begin());
    jobs = jobs.subspan(next.job_count);
    launch_planner(next, queue);
  };
  while (jobs.size() > PlannerParams::kMostJobs) {
    PlannerParams tables_alone{};
    launch(tables_alone);
  }
  launch(params);
}

MaskProgram program_for(const AttentionProblem& problem, Selections form, Queue& queue) {
  if (problem.mask.empty()) return {.band = problem.band};
  LoweredMask mask = lower_mask(problem);
  PlannerParams params{};
  plan(problem, mask, nullptr, form, params, queue);
  return mask.program;
}

}  // namespace

MaskPlan plan_tiles(const AttentionProblem& problem, const SequenceTable& sequences,
                    TileShape shape, Queue& queue, const int* only_if) {
  if (problem.mask.empty() || sequences.count == 0) return {.program = {.band = problem.band}};
  LoweredMask mask = lower_mask(problem);
  PlannerParams params{};
  params.sequences = sequences;
  params.only_if = only_if;
  const PlanLayout lists(problem, mask, shape, params);
  plan(problem, mask, &lists, Selections::kAsBits, params, queue);
  return params.plan;
}

MaskProgram mask_program_for(const AttentionProblem& problem, Queue& queue) {
  return program_for(problem, Selections::kAsBits, queue);
}

MaskProgram selecting_program_for(const AttentionProblem& problem, Queue& queue) {
  return program_for(problem, Selections::kAsLists, queue);
}

}  // namespace attnkit::gpu
