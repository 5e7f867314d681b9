#include "cpu/key_source.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "cpu/arrays.h"
#include "cpu/gather.h"

namespace attnkit::cpu {

float KeyArray::scale(int kv_head) const {
  const auto factor = static_cast<float>(scale_.factor);
  return scale_.per_head ? factor * read_at<float>(*scale_.per_head, {kv_head}) : factor;
}

std::byte* KeyArray::slot(const Sequence& sequence, int key) const {
  std::byte* start = nullptr;
  locate({.sequence = sequence}, {key, 1}, &start);
  return start;
}

void KeyArray::locate(const Unit& unit, const KeyList& keys, std::byte** starts) const {
  if (keys.count <= 0) return;
  const int page_size = static_cast<int>(array_.shape[1]);
  const std::int64_t page_bytes = stride_bytes(0), slot_bytes = stride_bytes(1);
  std::byte* head = static_cast<std::byte*>(array_.data) + unit.kv_head * stride_bytes(2);
  keys.for_each_run({0, keys.count}, [&](Range places, int origin) {
    const int first = unit.sequence.k_begin + origin + places.begin;
    int slot = first % page_size;
    for (int ordinal = first / page_size, at = places.begin; at < places.end; ++ordinal, slot = 0) {
      const int page = index_ ? index_->page(unit.sequence.index, ordinal) : unit.batch;
      for (; slot < page_size && at < places.end; ++slot, ++at) {
        starts[at] = page < 0 ? nullptr : head + page * page_bytes + slot * slot_bytes;
      }
    }
  });
}

ArrayRows KeyArray::rows(const Unit& unit, const TileKeys& tile) const {
  ArrayRows rows;
  rows.dtype = array_.dtype;
  rows.count = kTileSize - std::countl_zero(tile.seen);
  rows.length = static_cast<int>(array_.shape[3]);
  rows.step = array_.strides[3];
  locate(unit, tile.keys.at_most(rows.count), rows.starts);
  for (std::uint64_t hidden = ~tile.seen; hidden != 0; hidden &= hidden - 1) {
    rows.starts[std::countr_zero(hidden)] = nullptr;
  }
  return rows;
}

CellInPlace KeyArray::in_place(const Unit& unit, const TileKeys& tile) const {
  CellInPlace found;
  found.dtype = array_.dtype;
  found.length = static_cast<int>(array_.shape[3]);
  found.step = array_.strides[3];
  found.heads = unit.kv_heads;
  found.rows_per_head =
      unit.gathers() ? unit.heads_per_list : static_cast<int>(unit.rows_per_head());
  found.head_bytes = stride_bytes(2);
  found.heads_apart = std::abs(array_.strides[2]) > std::abs(array_.strides[1]);
  found.count = 0;
  locate(unit, tile.keys.at_most(kTileSize - std::countl_zero(tile.seen)), found.starts);
  for (std::uint64_t seen = tile.seen; seen != 0; seen &= seen - 1, ++found.count) {
    const int key = std::countr_zero(seen);
    found.keys[found.count] = static_cast<std::uint8_t>(key);
    found.starts[found.count] = found.starts[key];
  }

  std::byte** ahead = found.starts + found.count;
  std::byte** end = found.starts + round_up(found.count, kKeysAhead) + kKeysAhead;
  std::fill(ahead, end, nullptr);
  locate(unit, tile.next.at_most(kKeysAhead), ahead);
  std::replace(ahead, end, static_cast<std::byte*>(nullptr), ahead[-1]);
  return found;
}

KeySource::KeySource(const AttentionProblem& problem)
    : k(problem.k),
      v(problem.v),
      gathering(gathering_of(problem, /*may_take_tiles=*/!problem.packing)) {
  const Sequences all = sequences_of(problem);
  sequences.reserve(all.count);
  for (int index = 0; index < all.count; ++index) sequences.push_back(all[index]);
}

KeySource::KeySource(const CacheProblem& problem) : KeySource(problem.attention) {
  const CacheIndex index = CacheIndex::of(problem);
  k = KeyArray(problem.cache.k, index, problem.cache.k_scale);
  v = KeyArray(problem.cache.v, index, problem.cache.v_scale);
  // Tiles would need bits for the whole capacity, and the choice would depend on the batch.
  if (!gathering) gathering = gathering_of(problem.attention, /*may_take_tiles=*/false);
  scaled_rows = problem.scaled_rows;
  for (Sequence& sequence : sequences) sequence = index.entry(sequence).sequence;
}

}  // namespace attnkit::cpu
