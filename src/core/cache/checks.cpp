#include "core/cache/checks.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "core/dispatch.h"
#include "core/layout.h"

namespace attnkit {
namespace {

bool is_on_host(const TensorView& array) {
  return array.device.kind == Device::Kind::kCpu && array.device != kNoDevice;
}

void check_length(const CacheProblem& problem, int sequence, std::int64_t length, int added) {
  if (length >= 0 && length <= problem.max_k_len - added) return;
  const std::string got = text(length, " in sequence ", sequence);
  if (length < 0) refuse("cache_lens", "lengths of at least 0", got);
  const int capacity = problem.attention.k_len();
  const std::string total = added > 0 ? text(got, " with ", added, " to append") : got;
  if (length > capacity - added) {
    refuse("cache_lens", text("lengths within the cache's capacity of ", capacity), total);
  }
  refuse("cache_lens",
         text("lengths within the ", problem.max_k_len,
              " keys that mask covers (masks.tree covers only the last keys of each sequence)"),
         total);
}

void check_pages(const CacheIndex& index, int sequence, Range keys) {
  const Range ordinals = ordinals_of(keys, index.page_size);
  for (int ordinal = ordinals.begin; ordinal < ordinals.end; ++ordinal) {
    check_page(index, sequence, ordinal);
  }
}

/// The table entries that sequences append to, by their page.
class Writers {
 public:
  struct Writer {
    int page;
    PageUse use;
  };

  Writers(const CacheIndex& index, std::span<const Sequence> sequences) {
    for (const Sequence& sequence : sequences) {
      const CacheIndex::Entry entry = index.entry(sequence);
      const Range ordinals = ordinals_of(new_keys(entry), index.page_size);
      for (int ordinal = ordinals.begin; ordinal < ordinals.end; ++ordinal) {
        sorted_.push_back({index.page(sequence.index, ordinal), {entry, ordinal}});
      }
    }
    std::ranges::stable_sort(sorted_, {}, &Writer::page);
    may_be_written_.resize(std::bit_ceil(kBitsPerWriter * sorted_.size()));
    for (const Writer& writer : sorted_) may_be_written_[bit_of(writer.page)] = true;
  }

  [[nodiscard]] std::span<const Writer> of(int page) const {
    if (!may_be_written_[bit_of(page)]) return {};
    return {std::ranges::lower_bound(sorted_, page, {}, &Writer::page),
            std::ranges::upper_bound(sorted_, page, {}, &Writer::page)};
  }

 private:
  static constexpr std::size_t kBitsPerWriter = 64;

  /// Sequences' last pages are often evenly spaced, so the low bits of an id would not do.
  [[nodiscard]] std::size_t bit_of(int page) const {
    return fibonacci_hash(page) & (may_be_written_.size() - 1);
  }

  std::vector<Writer> sorted_;
  std::vector<bool> may_be_written_;  // spares nearly all of the table a search
};

}  // namespace

void expect_cache_dtype(const Argument& cache, const Argument& tokens) {
  const DType dtype = cache.view().dtype, wanted = tokens.view().dtype;
  if (dtype != DType::kFloat8E4M3) {
    cache.expect_dtype_of(tokens);
  } else if (size_of(wanted) != 2) {
    refuse<TypeError>(cache.name(),
                      text("dtype ", wanted, " like ", tokens.name(), " (fp8 needs 16-bit ",
                           tokens.name() == "q" ? "queries)" : "tokens)"),
                      text(dtype));
  }
}

CacheScale describe_scale(std::string_view name, CacheScale scale, const Argument& leader,
                          const TensorView& cache) {
  if (cache.dtype != DType::kFloat8E4M3 && (scale.factor != 1.0 || scale.per_head)) {
    refuse(name, text("no scale for a cache of dtype ", cache.dtype, " (only fp8 has one)"),
           scale.per_head ? "an array" : text(scale.factor));
  }
  if (!is_valid_scale(scale.factor)) {
    refuse(name, "a positive number that is finite in fp32", text(scale.factor));
  }
  if (scale.per_head) {
    scale.per_head =
        floats_beside(leader, name, *scale.per_head).broadcast_to({cache.shape[2]}, "[kv_heads]");
    scale.per_head->shape[0] = cache.shape[2];
  }
  return scale;
}

void check_scales(std::string_view name, const CacheScale& scale) {
  if (!scale.per_head || !is_on_host(*scale.per_head)) return;
  const TensorView& scales = *scale.per_head;
  for (std::int64_t head = 0; head < scales.shape[0]; ++head) {
    const auto value = read_real<double>(scales.data, scales.dtype, head * scales.strides[0]);
    if (!is_valid_scale(scale.factor * value)) {
      refuse(name, "positive numbers that are finite in fp32", text(value, " at index ", head));
    }
  }
}

void check_slots(std::span<const std::int64_t> slots, std::int64_t count) {
  const auto index_of = [&](std::int64_t slot, std::ptrdiff_t first = 0) {
    return std::find(slots.begin() + first, slots.end(), slot) - slots.begin();
  };
  std::vector<std::int64_t> named(slots.begin(), slots.end());
  std::erase_if(named, [](std::int64_t slot) { return slot < 0; });
  std::ranges::sort(named);
  if (!named.empty() && named.back() >= count) {
    refuse("slots", text("one of the cache's ", count, " slots, or a negative number"),
           text(named.back(), " at index ", index_of(named.back())));
  }
  if (const auto twice = std::ranges::adjacent_find(named); twice != named.end()) {
    const std::ptrdiff_t first = index_of(*twice);
    refuse("slots", "each slot at most once",
           text(*twice, " at indices ", first, " and ", index_of(*twice, first + 1)));
  }
}

void check_page(const CacheIndex& index, int sequence, int ordinal) {
  if (index.page(sequence, ordinal) >= 0) return;
  refuse("block_table", text("page ids from 0 to ", index.pages - 1),
         text(index.id(sequence, ordinal), " at index ", ordinal, " of sequence ", sequence));
}

void check_cache_values(const CacheProblem& problem, std::span<const Sequence> queries) {
  const AttentionProblem& attention = problem.attention;
  const KvCache& cache = problem.cache;
  check_scales(problem.latent ? "cache_scale" : "k_scale", cache.k_scale);
  check_scales("v_scale", cache.v_scale);
  if (!is_on_host(cache.lengths)) return;

  const CacheIndex index = CacheIndex::of(problem);
  for (const Sequence& sequence : queries) {
    check_length(problem, sequence.index, index.lengths[sequence.index], index.added_to(sequence));
  }
  if (!cache.block_table || !is_on_host(*cache.block_table) || is_on_host(attention.q)) return;

  const bool band_says_all = attention.mask.empty();
  for (const Sequence& sequence : queries) {
    const CacheIndex::Entry entry = index.entry(sequence);
    check_pages(index, sequence.index, new_keys(entry));
    if (band_says_all) check_pages(index, sequence.index, attention.band.keys_of(entry.sequence));
  }
  MaskProgram band;
  band.band = attention.band;
  check_appends(problem, queries, {.mask = band, .heads = band_says_all ? 1 : 0});
}

void check_appends(const CacheProblem& problem, std::span<const Sequence> sequences, Sight sight) {
  if (!problem.new_k || !problem.cache.block_table) return;
  const CacheIndex index = CacheIndex::of(problem);
  const Writers writers(index, sequences);
  for (const Sequence& sequence : sequences) {
    const CacheIndex::Entry entry = index.entry(sequence);
    const Range ordinals =
        ordinals_of(keys_in_reach(problem.attention.band, entry), index.page_size);
    for (int ordinal = ordinals.begin; ordinal < ordinals.end; ++ordinal) {
      for (const auto& [page, writer] : writers.of(index.page(sequence.index, ordinal))) {
        if (!writer.overwrites({entry, ordinal}, index.page_size, sight)) continue;
        refuse("block_table", "each new token to have a slot of its own",
               text("page ", page, " at index ", writer.ordinal, " of sequence ",
                    writer.entry.sequence.index, ", which appends to a slot that sequence ",
                    sequence.index, " uses at index ", ordinal));
      }
    }
  }
}

}  // namespace attnkit
