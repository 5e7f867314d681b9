// The schedule of a batch that mixes prefill chunks, draft tokens and single steps.
//
// A unit is a tile of rows of one KV head of one sequence, a row being one query head of one token.
// Units are cut into parts where they are too few, or too long, to keep all blocks busy. A planning
// kernel picks the longest part, and sorts the sequences by the length of theirs. Blocks then claim
// the parts, longest first.
//
// A sequence with one unit for each KV head reads its keys once, and is bound by memory. Such
// sequences have a queue of their own, with which some blocks start, so that their reads overlap
// the others' arithmetic.
#pragma once

#include <cmath>

#include "cuda/decode/schedule.h"

namespace attnkit::gpu {

/// Good enough for an estimate, in two instructions.
ATTNKIT_HOST_DEVICE float rough_ratio(auto dividend, auto divisor) {
#ifdef __CUDA_ARCH__
  return __fdividef(dividend, divisor);
#else
  return static_cast<float>(dividend) / static_cast<float>(divisor);
#endif
}

struct PrefillSchedule {
  static constexpr int kQueues = 2, kMemoryBound = 1;
  static constexpr int kSlotsPerBlock = 4, kShortestPart = 2, kCandidates = 16;

  /// What a sequence asks for, in steps of one tile of keys.
  struct Demand {
    int row_tiles = 0;
    int longest = 0;
    float mean = 0.0F;
    float rows = 0.0F;  ///< a unit's, as a share of all that it can have

    [[nodiscard]] ATTNKIT_HOST_DEVICE int queue() const {
      return row_tiles == 1 ? kMemoryBound : 0;
    }
    [[nodiscard]] ATTNKIT_HOST_DEVICE int parts(int limit) const {
      return max_of(ceil_div(longest, limit), 1);
    }
    /// Starting and finishing cost about a step, and a full partial result two more.
    [[nodiscard]] ATTNKIT_HOST_DEVICE float cost_of_part(int parts) const {
      return rough_ratio(mean, parts) + (parts > 1 ? 1.0F + 2.0F * rows : 1.0F);
    }
  };

  /// Sums over sequences, when no part is longer than some limit.
  struct Load {
    float cost = 0.0F, memory_bound_cost = 0.0F, slots = 0.0F;
    float long_parts = 0.0F, long_cost = 0.0F;  ///< of those above half the limit
  };

  /// The planning kernel's own notes.
  struct Request {
    Sequence sequence;
    Demand demand;
    int sorted = 0;  ///< the sequence that comes in this place
  };

  struct Entry {
    Sequence sequence;
    int first_number = 0;  ///< its parts take the numbers from here on
    int parts = 1;         ///< of each unit
    int first_slot = 0;
  };

  /// Entries and numbers are those of the first queue, and then those of the second.
  struct Plan {
    int entries;
    int next_number[kQueues], end_number[kQueues];
    int memory_bound_blocks;
    int used_slots;
  };

  int blocks = 1;
  Divisor unit_rows;
  Divisor keys;  ///< of a step
  int slots = 0;
  int fewest_tokens = 1;  ///< a sequence with fewer is left out
  Request* requests = nullptr;
  Entry* entries = nullptr;
  Plan* plan = nullptr;

  [[nodiscard]] ATTNKIT_HOST_DEVICE Demand demand_of(const DecodeSchedule& call,
                                                     const Sequence& sequence) const {
    if (sequence.q_len < fewest_tokens) return {};
    const int rows = sequence.q_len * call.group, row_tiles = ceil_div(rows, unit_rows);
    const int first = tiles_of(call.keys_of({sequence}, unit_rows)).size();
    const int last =
        tiles_of(call.keys_of({sequence, 0, (row_tiles - 1) * unit_rows}, unit_rows)).size();
    return {row_tiles, max_of(first, last), static_cast<float>(first + last) / 2,
            rough_ratio(min_of<int>(rows, unit_rows), int{unit_rows})};
  }

  ATTNKIT_HOST_DEVICE static void add(Load& load, const Demand& demand, int kv_heads, int limit) {
    const int parts = demand.parts(limit);
    const auto count = static_cast<float>(demand.row_tiles * kv_heads) * static_cast<float>(parts);
    const float cost = count * demand.cost_of_part(parts);
    load.cost += cost;
    if (demand.queue() == kMemoryBound) load.memory_bound_cost += cost;
    if (parts > 1) load.slots += count;
    if (demand.longest > limit / 2) load.long_parts += count, load.long_cost += cost;
  }

  /// The limits worth trying. The first cuts nothing, and the others fill 1 to 8 waves of blocks.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int limit_of(int candidate, int longest, float cost) const {
    const int waves = (candidate + 1) / 2;
    const auto fit = static_cast<int>(static_cast<float>(waves * blocks) *
                                      rough_ratio(longest, max_of(cost, 1.0F)));
    return max_of(ceil_div(longest, max_of(fit + 1 - candidate % 2, 1)), int{kShortestPart});
  }

  /// An estimate of when the last block ends. The long parts come in waves, and the others fill up.
  [[nodiscard]] ATTNKIT_HOST_DEVICE float duration(const Load& load, int limit) const {
    if (load.slots > static_cast<float>(slots)) return INFINITY;
    const float waves = ceilf(rough_ratio(load.long_parts - 0.5F, blocks));
    const float of_waves = waves * rough_ratio(load.long_cost, max_of(load.long_parts, 1.0F));
    return max_of(max_of(rough_ratio(load.cost, blocks), of_waves), static_cast<float>(limit));
  }

  /// Fewer than its share, so that the queue's short end is left to fill the other's last gaps. But
  /// each part that takes half of the whole time starts at once.
  [[nodiscard]] ATTNKIT_HOST_DEVICE int memory_bound_blocks(float share, int urgent_parts) const {
    return max_of(static_cast<int>(0.75F * share * static_cast<float>(blocks)), urgent_parts);
  }

  /// The part with a `number` among the entry's. Its tiles are all those of the unit, for `cut`.
  ///
  /// A line is one part of the keys of one head. Lines go in sections that have two parts for each
  /// block, so that their readers meet in L2, and a section starts with its latest rows.
  [[nodiscard]] ATTNKIT_HOST_DEVICE Segment segment_of(const DecodeSchedule& call,
                                                       const Entry& entry, int number) const {
    const int row_tiles = ceil_div(entry.sequence.q_len * call.group, unit_rows);
    const int lines = call.kv_heads * entry.parts;
    const int from_end = lines * row_tiles - 1 - (number - entry.first_number);
    const int per_section = ceil_div(2 * blocks, row_tiles);
    const int first_line = from_end / (per_section * row_tiles) * per_section;
    const int own_lines = min_of(per_section, lines - first_line);
    const int in_section = from_end - first_line * row_tiles;
    const int row_tile = in_section / own_lines, line = first_line + in_section % own_lines;

    const Unit unit{entry.sequence, line % call.kv_heads, row_tile * unit_rows};
    const int slot = entry.first_slot + (row_tile * call.kv_heads + unit.kv_head) * entry.parts;
    return {{unit, entry.parts, slot, slot + 1},
            line / call.kv_heads,
            tiles_of(call.keys_of(unit, unit_rows)),
            {}};
  }

  /// A segment's share of all its unit's `tiles`.
  ATTNKIT_HOST_DEVICE static Range cut(const Segment& segment, Range tiles) {
    const int each = tiles.size() / segment.parts.count, rest = tiles.size() % segment.parts.count;
    const auto start = [&](int part) { return tiles.begin + part * each + min_of(part, rest); };
    return {start(segment.part), start(segment.part + 1)};
  }

 private:
  [[nodiscard]] ATTNKIT_HOST_DEVICE Range tiles_of(Range seen) const {
    if (seen.size() == 0) return {};
    return {seen.begin / keys, ceil_div(seen.end, keys)};
  }
};

}  // namespace attnkit::gpu
