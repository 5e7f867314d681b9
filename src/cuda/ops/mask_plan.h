// What a kernel knows of a mask: which tiles it meets, and which keys no query sees. Each launch
// has a plan of its own, in its own tile shape.
#pragma once

#include <cstdint>

#include "core/attention/problem.h"
#include "core/mask/program.h"
#include "cuda/runtime/queue.h"
#include "cuda/schedule/tile_lists.h"

namespace attnkit::gpu {

/// A bit for each key of each KV head, set if some query sees it.
struct SeenKeys {
  std::uint32_t* words = nullptr;
  TileSlots slots;
  int head_stride = 0;  ///< 0 when all heads share the mask

  [[nodiscard]] ATTNKIT_HOST_DEVICE std::uint32_t* of(const Sequence& sequence, int kv_head) const {
    return words + std::int64_t{kv_head} * head_stride +
           (sequence.k_begin / kKeysPerWord + sequence.index * slots.per_sequence);
  }
};

struct MaskPlan {
  MaskProgram program;
  TileLists by_query{}, by_key{};
  SeenKeys seen{};

  [[nodiscard]] ATTNKIT_HOST_DEVICE bool exists() const { return program.step_count > 0; }
  [[nodiscard]] ATTNKIT_HOST_DEVICE const TileLists& by(Axis axis) const {
    return axis == Axis::kQueries ? by_query : by_key;
  }

  /// Bit n says whether `key + n` exists and no query sees it, up to the end of the word of `key`.
  /// Kernels read such keys as zeros: they may hold anything, and a weight of 0 would keep a NaN.
  [[nodiscard]] ATTNKIT_HOST_DEVICE std::uint32_t unseen_from(const Sequence& sequence, int kv_head,
                                                              int key, bool planned) const {
    if (key >= sequence.k_len) return 0;
    const std::uint32_t seen_keys =
        planned ? seen.of(sequence, kv_head)[key / kKeysPerWord] >> key % kKeysPerWord
                : bits_of(program.band.keys_of(sequence), key);
    return low_bits(sequence.k_len - key) & ~seen_keys;
  }
};

/// A kernel's tiles, of at most two cells a side. A smaller one counts as its cell does.
struct TileShape {
  int queries = kKeysPerCell, keys = kKeysPerCell;
  bool keeps_keys = false;  ///< then the plan also lists the tiles by key
};

/// Just the band when that is the whole mask. Nothing is planned if `*only_if` turns out to be 0.
MaskPlan plan_tiles(const AttentionProblem& problem, const SequenceTable& sequences,
                    TileShape shape, Queue& queue, const int* only_if = nullptr);

/// For a kernel that needs no tiles. Like `plan_tiles`, it fills the mask's tables unless the
/// problem's plan has them already.
MaskProgram mask_program_for(const AttentionProblem& problem, Queue& queue);

/// The same for a kernel that gathers. The other two turn each selection into bits.
MaskProgram selecting_program_for(const AttentionProblem& problem, Queue& queue);

}  // namespace attnkit::gpu
