#include "core/index_checks.h"

#include <cstdlib>
#include <unordered_map>

#include "core/checks.h"

namespace attnkit {
namespace {

using Indices = std::vector<std::int64_t>;

bool should_check(Device device) {
  if (device.kind == Device::Kind::kCpu) return true;
  const char* setting = std::getenv("ATTNKIT_CHECK");
  return setting != nullptr && std::string_view(setting) == "1";
}

void check_offsets(std::string_view name, const Indices& offsets, int tokens, int max_length) {
  for (std::size_t at = 0; at < offsets.size(); ++at) {
    if (offsets[at] < 0 || offsets[at] > tokens) {
      refuse(name, text("offsets from 0 to the token count, ", tokens),
             text(offsets[at], " at index ", at));
    }
    if (at == 0) continue;
    const std::int64_t length = offsets[at] - offsets[at - 1];
    if (length < 0) {
      refuse(name, "offsets that never decrease",
             text(offsets[at], " after ", offsets[at - 1], " at index ", at));
    }
    if (length > max_length) {
      refuse(name, text("sequences within the ", max_length, " tokens that mask and bias cover"),
             text(length, " tokens in sequence ", at - 1));
    }
  }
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

/// `ids` is the sequence's row of the block table.
void check_pages(const CacheProblem& problem, int sequence, const std::int64_t* ids, Range keys) {
  if (keys.size() == 0) return;
  const std::int64_t pages = problem.cache.k.shape[0], page_size = problem.cache.k.shape[1];
  for (std::int64_t at = keys.begin / page_size; at * page_size < keys.end; ++at) {
    if (ids[at] < 0 || ids[at] >= pages) {
      refuse("block_table", text("page ids from 0 to ", pages - 1),
             text(ids[at], " at index ", at, " of sequence ", sequence));
    }
  }
}

}  // namespace

void check_index_values(const AttentionProblem& problem, const Backend& backend,
                        const Context& context) {
  const auto& packing = problem.packing;
  if (!packing || !should_check(problem.q.device)) return;
  check_offsets("cu_seqlens_q", backend.read_indices(packing->cu_seqlens_q, context),
                problem.q_len(), packing->max_q_len);
  const bool shared = packing->cu_seqlens_k.data == packing->cu_seqlens_q.data;
  check_offsets(shared ? "cu_seqlens_k (the same as cu_seqlens_q)" : "cu_seqlens_k",
                backend.read_indices(packing->cu_seqlens_k, context), problem.k_len(),
                packing->max_k_len);
}

void check_index_values(const CacheProblem& problem, const Backend& backend,
                        const Context& context) {
  const AttentionProblem& attention = problem.attention;
  if (!should_check(attention.q.device)) return;

  Indices offsets;
  if (const auto& packing = attention.packing) {
    offsets = backend.read_indices(packing->cu_seqlens_q, context);
    check_offsets("cu_seqlens_q", offsets, attention.q_len(), packing->max_q_len);
  }
  const Indices lengths = backend.read_indices(problem.cache.lengths, context);
  const OptionalTensor& table = problem.cache.block_table;
  const bool checks_pages = table && attention.q.device.kind != Device::Kind::kCpu;
  const Indices ids = checks_pages ? backend.read_indices(*table, context) : Indices();
  const int appended = CacheIndex::of(problem).appended;

  for (int index = 0; index < attention.sequences(); ++index) {
    const int q_len = attention.packing ? static_cast<int>(offsets[index + 1] - offsets[index])
                                        : attention.q_len();
    const int added = appended < 0 ? q_len : appended;
    check_length(problem, index, lengths[index], added);
    if (!checks_pages) continue;
    const Sequence sequence{.q_len = q_len, .k_len = static_cast<int>(lengths[index]) + added};
    const std::int64_t* row = ids.data() + index * table->shape[1];
    check_pages(problem, index, row, {sequence.k_len - added, sequence.k_len});
    if (attention.mask.empty()) check_pages(problem, index, row, attention.band.keys_of(sequence));
  }
}

void check_index_values(const LinearProblem& problem, const Backend& backend,
                        const Context& context) {
  const AttentionProblem& attention = problem.attention;
  if (!attention.packing || !should_check(attention.q.device)) return;
  check_offsets("cu_seqlens", backend.read_indices(attention.packing->cu_seqlens_q, context),
                attention.q_len(), kMaxLength);
}

void check_index_values(const LinearStepProblem& problem, const Backend& backend,
                        const Context& context) {
  if (!should_check(problem.slots.device)) return;
  const std::int64_t count = problem.tokens.state ? problem.tokens.state->shape[0] : 0;
  const Indices slots = backend.read_indices(problem.slots, context);
  std::unordered_map<std::int64_t, std::size_t> first_use;
  for (std::size_t at = 0; at < slots.size(); ++at) {
    if (slots[at] == -1) continue;
    if (slots[at] < 0 || slots[at] >= count) {
      refuse("slots", text("-1 or one of the ", count, " slots of states"),
             text(slots[at], " at index ", at));
    }
    if (const auto [use, is_first] = first_use.emplace(slots[at], at); !is_first) {
      refuse("slots", "each slot at most once",
             text(slots[at], " at indices ", use->second, " and ", at));
    }
  }
}

}  // namespace attnkit
