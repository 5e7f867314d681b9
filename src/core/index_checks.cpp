#include "core/index_checks.h"

#include <cstdlib>

#include "core/cache/checks.h"
#include "core/checks.h"
#include "core/dispatch.h"
#include "core/linear/index_checks.h"

namespace attnkit {
namespace {

using Indices = std::vector<std::int64_t>;

bool should_check(Device device) {
  if (device.kind == Device::Kind::kCpu) return device != kNoDevice;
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

/// Each sequence's index and q_len, which is 0 if the offsets are only outlined.
std::vector<Sequence> checked_queries(const AttentionProblem& problem, Backend& backend) {
  const auto& packing = problem.packing;
  Indices offsets(packing ? problem.sequences() + 1 : 0);
  if (packing && packing->cu_seqlens_q.device != kNoDevice) {
    offsets = backend.read_indices(packing->cu_seqlens_q);
    check_offsets("cu_seqlens_q", offsets, problem.q_len(), packing->max_q_len);
  }
  std::vector<Sequence> queries(problem.sequences());
  for (int index = 0; index < problem.sequences(); ++index) {
    const std::int64_t length = packing ? offsets[index + 1] - offsets[index] : problem.q_len();
    queries[index] = {.index = index, .q_len = static_cast<int>(length)};
  }
  return queries;
}

/// Points `array` at a copy of its values on the host, which lives as long as the result.
[[nodiscard]] Indices bring_to_host(TensorView& array, Backend& backend) {
  Indices values = backend.read_indices(array);
  const auto& shape = array.shape;
  array = array.rank == 1
              ? TensorView::contiguous(values.data(), DType::kInt64, {shape[0]})
              : TensorView::contiguous(values.data(), DType::kInt64, {shape[0], shape[1]});
  return values;
}

}  // namespace

void check_index_values(const AttentionProblem& problem, Backend& backend) {
  const auto& packing = problem.packing;
  if (!packing || !should_check(problem.q.device)) return;
  check_offsets("cu_seqlens_q", backend.read_indices(packing->cu_seqlens_q), problem.q_len(),
                packing->max_q_len);
  const bool shared = packing->cu_seqlens_k.data == packing->cu_seqlens_q.data;
  check_offsets(shared ? "cu_seqlens_k (the same as cu_seqlens_q)" : "cu_seqlens_k",
                backend.read_indices(packing->cu_seqlens_k), problem.k_len(), packing->max_k_len);
}

void check_index_values(const CacheProblem& problem, Backend& backend) {
  const Device device = problem.attention.q.device;
  if (device != kNoDevice && !should_check(device)) return;
  const std::vector<Sequence> queries = checked_queries(problem.attention, backend);
  if (device.kind == Device::Kind::kCpu) {
    check_cache_values(problem, queries);
    return;
  }
  CacheProblem readable = problem;
  OptionalTensor& table = readable.cache.block_table;
  const Indices lengths = bring_to_host(readable.cache.lengths, backend);
  const Indices ids = table ? bring_to_host(*table, backend) : Indices();
  check_cache_values(readable, queries);
}

void check_index_values(const CacheWriteProblem& problem, Backend& backend) {
  check_scales("k_scale", problem.k.scale);
  if (problem.v) check_scales("v_scale", problem.v->scale);
  if (!should_check(problem.slots.device)) return;
  check_slots(backend.read_indices(problem.slots), problem.slot_count());
}

void check_index_values(const MlaProblem& problem, Backend& backend) {
  check_index_values(problem.attention, backend);
}

void check_index_values(const TopKeysProblem& problem, Backend& backend) {
  check_index_values(problem.attention, backend);
}

void check_index_values(const LinearProblem& problem, Backend& backend) {
  const AttentionProblem& attention = problem.attention;
  Indices offsets;
  if (attention.packing && should_check(attention.q.device)) {
    offsets = backend.read_indices(attention.packing->cu_seqlens_q);
    check_offsets("cu_seqlens", offsets, attention.q_len(), kMaxLength);
  }
  if (!problem.states_at || !should_check(problem.states_at->device)) return;
  // Where the offsets cannot be read, the token count is the only bound.
  Indices lengths(attention.sequences(), attention.q_len());
  for (std::size_t at = 1; at < offsets.size(); ++at) {
    lengths[at - 1] = offsets[at] - offsets[at - 1];
  }
  check_state_marks(backend.read_indices(*problem.states_at), lengths);
}

void check_index_values(const LinearStepProblem& problem, Backend& backend) {
  // Only `slots` tells which rows of `token_slots` count.
  if (!should_check(problem.slots.device)) return;
  const OptionalTensor& of_tokens = problem.token_slots;
  const bool reads_both = of_tokens && should_check(of_tokens->device);
  check_state_slots(backend.read_indices(problem.slots),
                    reads_both ? backend.read_indices(*of_tokens) : Indices(),
                    problem.state ? problem.state->shape[0] : 0);
}

}  // namespace attnkit
