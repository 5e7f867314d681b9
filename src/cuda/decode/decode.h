// What a decode kernel is told, and the kernels around it that any GPU can run.
#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <optional>

#include "core/cache/problem.h"
#include "core/mask/program.h"
#include "cuda/decode/prefill_schedule.h"
#include "cuda/ops/mask_plan.h"
#include "cuda/runtime/queue.h"
#include "cuda/softmax/modifiers.h"
#include "cuda/softmax/row_results.h"

namespace attnkit::gpu {

/// What a cache's stored values are multiplied by.
struct HeadScale {
  float factor = 1.0F;
  HeadValues per_head;

  static HeadScale of(const CacheScale& scale) {
    return {static_cast<float>(scale.factor), HeadValues::of(scale.per_head)};
  }

  /// NaN for a bad value in the array.
  ATTNKIT_HOST_DEVICE float operator[](int kv_head) const {
    if (per_head.data == nullptr) return factor;
    const float scale = factor * per_head[kv_head];
    return is_valid_scale(scale) ? scale : NAN;
  }
};

/// Normalised fp32 outputs [slots, rows, width] and the terms of their lse [slots, rows].
struct PartialResults {
  float* out = nullptr;
  LseTerms<float>* lse = nullptr;
  int slots = 0, rows = 0, width = 0;
  Divisor runs_per_row;  ///< of 8 columns
  UnitParts* records = nullptr;
  /// If given, only so many slots have a record. It is known before the decode kernel starts.
  const int* used_slots = nullptr;
  /// A counter at 0 for each block, if the kernel merges its own results.
  int* arrivals = nullptr;
};

/// What a share's first leg leaves. Only as many rows are in memory as a unit can have.
struct DecodeBaton {
  static constexpr int kColumns = 512;

  float progress[128][8];  ///< of each thread that holds a softmax
  float out[kUnitRows][kColumns];
};

struct DecodeParams {
  Relay relay;  ///< its runs are the shares
  Rows q, out;
  RowResults results;
  Rows k, v;  ///< the batch axis counts pages
  HeadScale k_scale, v_scale;
  HeadValues sinks;
  ScoreModifiers modifiers;
  PartialResults partials;
  DecodeSchedule schedule;
  MaskProgram mask;
  bool mask_varies_by_head = false;

  /// Whether the schedule is plain, and there is nothing but a band and scales that are numbers.
  [[nodiscard]] bool is_plain() const {
    return schedule.is_plain() && mask.step_count == 0 && modifiers.softcap == 0.0F &&
           modifiers.alibi_slopes.data == nullptr && sinks.data == nullptr &&
           k_scale.per_head.data == nullptr && v_scale.per_head.data == nullptr;
  }

  /// A unit's row as a token and a query head. Rows past the last token pad the unit.
  struct Query {
    int token, head;
  };

  [[nodiscard]] ATTNKIT_HOST_DEVICE Query query_of(const Unit& unit, int row) const {
    const Divisor& group = schedule.group;
    return {(unit.first_row + row) / group, unit.kv_head * group + (unit.first_row + row) % group};
  }

  /// How many rows the sequence has, from the unit's first on.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int rows_from(const Unit& unit) const {
    return unit.sequence.q_len * schedule.group - unit.first_row;
  }
};

/// Plain attention with at most this many queries is worth decoding.
inline constexpr int kMostDecodedQueries = 64;

/// All that the set-up needs to know about a decode kernel.
struct DecodePlanning {
  int blocks;  ///< how many the GPU holds at once
  /// `k` and `v` are the arrays that `params` addresses. They, q and out have aligned rows.
  std::function<void(const DecodeParams& params, const TensorView& k, const TensorView& v)> launch;
  /// The kernel reads the caller's q, k and v as they are, and out's rows need only be contiguous.
  bool any_layout = false;
  /// The kernel leaves the merge room on a multiprocessor, and need not record a plain schedule.
  bool leaves_room = true;
  /// If positive, the query heads of one KV head are dealt out to so many imaginary ones.
  int dealt_kv_heads = 0;
  /// The kernel merges its partial results itself if it is given `arrivals`.
  bool can_merge = false;
  /// If larger, it replaces `blocks` for a paged cache.
  int blocks_for_pages = 0;
  /// Set if the kernel follows this and not the decode schedule.
  std::optional<PrefillSchedule> prefill{};
  /// `launch` gives the sequences with more tokens to another kernel.
  int most_tokens = kMaxLength;
  /// The kernel can run its shares as a relay, so that none need wait for a second wave.
  bool can_relay = false;
};

/// Each decode kernel has one. It reads only the shapes and dtypes of k and v.
using DecodePlanner = DecodePlanning (*)(const AttentionProblem&, Queue&);

/// Schedules, checks and appends, launches the kernel and merges its partial results.
void decode_with(DecodePlanner planner, const CacheProblem& problem, const ForwardArrays& arrays,
                 Queue& queue);

/// The same for unpacked keys that are given whole.
void decode_with(DecodePlanner planner, const AttentionProblem& problem,
                 const ForwardArrays& arrays, Queue& queue);

/// `prepare_forward` for a call on a cache, whose cu_seqlens_q is checked against the queries
/// alone.
SequenceTable prepare_queries(AttentionProblem problem, const ForwardArrays& arrays,
                              const TensorView& out, Queue& queue);

/// Finds the sequences that have a bad length, page id or scale, or that would overwrite a key, and
/// appends the others' new tokens. Returns a flag for each sequence.
const int* check_and_append(const CacheProblem& problem, const DecodeParams& params, Queue& queue);

/// Memory for the lists of visible tiles; none if the mask leaves no tile out.
TileListing allocate_listing(const DecodeParams& params, int kv_heads, int max_k_len, Queue& queue);
void list_visible_tiles(const DecodeParams& params, Queue& queue);

/// For `blocks` that take units and steps of this `shape`. `plan_prefill_batch` fills it.
PrefillSchedule prefill_schedule(const AttentionProblem& problem, int blocks, TileShape shape,
                                 Queue& queue);
void plan_prefill_batch(const DecodeSchedule& call, const PrefillSchedule& schedule, Queue& queue);

/// Joins the units that were cut. If it `runs_beside` the decode kernel, it works a plain schedule
/// out again meanwhile, which is sooner done than reading the records afterwards.
void merge_parts(const DecodeParams& params, DType dtype, bool runs_beside, Queue& queue);

}  // namespace attnkit::gpu
