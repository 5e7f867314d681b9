#include "cpu/cache.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/cache/checks.h"
#include "cpu/gather.h"
#include "cpu/workers.h"

namespace attnkit::cpu {
namespace {

/// Raises if the row sees any of `keys`, none of which has a page.
void check_hidden(const CacheIndex& index, const MaskProgram& mask, const Sequence& sequence,
                  int head, int row, Range keys) {
  while ((keys.begin = skip_hidden_keys(mask, sequence, head, row, keys)) < keys.end) {
    const int word = keys.begin / kKeysPerWord, first = word * kKeysPerWord;
    if (const std::uint32_t seen = mask.bits(sequence, head, row, word) & bits_of(keys, first)) {
      check_page(index, sequence.index, (first + std::countr_zero(seen)) / index.page_size);
    }
    keys.begin = first + kKeysPerWord;
  }
}

/// Asks the mask only about the runs of keys that have no page.
void check_seen_pages(const CacheIndex& index, const PlannedMask& mask, const Sequence& sequence,
                      int heads) {
  const Range keys = mask.program().band.keys_of(sequence);
  if (keys.size() == 0) return;
  const int entries = ceil_div(keys.end, index.page_size);
  for (int entry = keys.begin / index.page_size; entry < entries; ++entry) {
    const int first = entry;
    while (entry < entries && index.page(sequence.index, entry) < 0) ++entry;
    if (entry == first) continue;
    const Range missing{first * index.page_size, std::min(entry * index.page_size, keys.end)};
    for (int head = 0; head < (mask.varies_by_head() ? heads : std::min(heads, 1)); ++head) {
      for (int row = 0; row < sequence.q_len; ++row) {
        check_hidden(index, mask.program(), sequence, head, row, missing);
      }
    }
  }
}

/// The same for a call that gathers, whose rows are asked only if some key has no page.
void check_listed_pages(const CacheIndex& index, const PlannedMask& mask, const Sequence& sequence,
                        int heads, const Gathering& gathering) {
  Range pages = ordinals_of(mask.program().band.keys_of(sequence), index.page_size);
  while (pages.size() > 0 && index.page(sequence.index, pages.begin) >= 0) ++pages.begin;
  if (pages.size() == 0) return;
  KeyLister lister(gathering);
  for (int head = 0; head < heads;
       head += mask.varies_by_head() ? gathering.heads_per_list : heads) {
    for (int row = 0; row < sequence.q_len; ++row) {
      for (const int key : lister.visible_keys({mask.program(), sequence, head, row})) {
        check_page(index, sequence.index, key / index.page_size);
      }
    }
  }
}

/// Stores every KV head of the token at `from` in `tokens`.
void store_token(const TensorView& tokens, Index from, const KeyArray& cache, std::byte* slot) {
  const TensorView& stored = cache.view();
  const std::int64_t dim = stored.shape[3], size = size_of(stored.dtype);
  const std::int64_t from_step = tokens.strides[3], to_step = stored.strides[3];
  for (int head = 0; head < stored.shape[2]; ++head) {
    from[2] = head;
    const std::byte* source = address_of(tokens, from);
    std::byte* target = slot + head * stored.strides[2] * size;
    if (stored.dtype == DType::kFloat8E4M3 && tokens.dtype != stored.dtype) {
      const float scale = cache.scale(head);
      for (std::int64_t d = 0; d < dim; ++d) {
        const auto value = read_real<float>(source, tokens.dtype, d * from_step);
        target[d * to_step] = std::byte{to_float8(value / scale)};
      }
    } else if (from_step == 1 && to_step == 1) {
      std::memcpy(target, source, dim * size);
    } else {
      for (std::int64_t d = 0; d < dim; ++d) {
        std::memcpy(target + d * to_step * size, source + d * from_step * size, size);
      }
    }
  }
}

}  // namespace

void check_pages(const CacheProblem& problem, const KeySource& source, const PlannedMask& mask) {
  if (!problem.cache.block_table) return;
  const CacheIndex index = CacheIndex::of(problem);
  for (const Sequence& sequence : source.sequences) {
    if (source.gathering) {
      check_listed_pages(index, mask, sequence, problem.attention.heads(), source.gathering);
    } else {
      check_seen_pages(index, mask, sequence, problem.attention.heads());
    }
    for (int key = index.entry(sequence).old_length; key < sequence.k_len; ++key) {
      check_page(index, sequence.index, key / index.page_size);
    }
  }
  check_appends(problem, source.sequences,
                {mask.program(), mask.varies_by_head() ? problem.attention.heads() : 1});
}

void append(const CacheProblem& problem, const KeySource& source, const Context& context) {
  if (!problem.new_k || !problem.new_v || problem.new_k->elements() == 0) return;
  const TensorView &new_k = *problem.new_k, &new_v = *problem.new_v;
  const CacheIndex index = CacheIndex::of(problem);
  const Sequences sequences = sequences_of(problem.attention);
  if (sequences.count == 0) return;
  const std::int64_t tokens = new_k.shape[1];
  Workers::for_elements(context, new_k.elements() + new_v.elements())
      .for_each(new_k.shape[0] * tokens, [&](int /*worker*/, std::int64_t task) {
        const auto batch = static_cast<int>(task / tokens), token = static_cast<int>(task % tokens);
        const Sequence& sequence =
            source.sequences[sequences.packed()
                                 ? sequences.q_offsets.sequence_of(token, sequences.count)
                                 : batch];
        const Range added{index.entry(sequence).old_length, sequence.k_len};
        const int key = added.begin + token - sequence.q_begin;
        if (!added.contains(key)) return;
        store_token(new_k, {batch, token}, source.k, source.k.slot(sequence, key));
        store_token(new_v, {batch, token}, source.v, source.v.slot(sequence, key));
      });
}

void write_cache(const CacheWriteProblem& problem, const Context& context) {
  const std::int64_t elements =
      problem.k.tokens.elements() + (problem.v ? problem.v->tokens.elements() : 0);
  const std::int64_t page_size = problem.page_size();
  Workers::for_elements(context, elements)
      .for_each(problem.tokens(), [&](int /*worker*/, std::int64_t token) {
        const TensorView& slots = problem.slots;
        const std::int64_t slot = read_index(slots.data, slots.dtype, token * slots.strides[0]);
        if (slot < 0) return;
        const auto store = [&](const CacheWriteProblem::Part& part) {
          store_token(part.tokens, {0, token}, KeyArray(part.cache, {}, part.scale),
                      address_of(part.cache, {slot / page_size, slot % page_size}));
        };
        store(problem.k);
        if (problem.v) store(*problem.v);
      });
}

}  // namespace attnkit::cpu
