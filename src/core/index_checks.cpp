#include "core/index_checks.h"

#include <cstdlib>
#include <unordered_set>

#include "core/checks.h"

namespace attnkit {
namespace {

using Indices = std::vector<std::int64_t>;

bool asked_to_check() {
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

/// Each sequence lies between two neighbouring `bounds`.
void check_one_run_each(const Indices& ids, const Indices& bounds) {
  for (std::size_t sequence = 0; sequence + 1 < bounds.size(); ++sequence) {
    const std::int64_t begin = bounds[sequence];
    std::unordered_set<std::int64_t> seen;
    for (std::int64_t at = begin; at < bounds[sequence + 1]; ++at) {
      const bool starts_run = at == begin || ids[at] != ids[at - 1];
      if (starts_run && !seen.insert(ids[at]).second) {
        refuse("mask ids", "each document to be one run",
               text("id ", ids[at], " again at position ", at - begin, " of sequence ", sequence));
      }
    }
  }
}

Indices row_bounds(const TensorView& ids) {
  Indices bounds;
  for (std::int64_t row = 0; row <= ids.shape[0]; ++row) bounds.push_back(row * ids.shape[1]);
  return bounds;
}

}  // namespace

void check_index_values(const AttentionProblem& problem, const Backend& backend,
                        const Context& context) {
  if (!problem.packing && problem.mask.empty()) return;
  if (problem.q.device.kind != Device::Kind::kCpu && !asked_to_check()) return;

  Indices key_offsets;
  if (const auto& packing = problem.packing) {
    check_offsets("cu_seqlens_q", backend.read_indices(packing->cu_seqlens_q, context),
                  problem.q_len(), packing->max_q_len);
    key_offsets = backend.read_indices(packing->cu_seqlens_k, context);
    const bool shared = packing->cu_seqlens_k.data == packing->cu_seqlens_q.data;
    check_offsets(shared ? "cu_seqlens_k (the same as cu_seqlens_q)" : "cu_seqlens_k", key_offsets,
                  problem.k_len(), packing->max_k_len);
  }
  if (problem.mask_plan != nullptr) return;
  for (const Mask::Node& node : problem.mask) {
    if (node.kind != Mask::Node::Kind::kDocuments) continue;
    check_one_run_each(backend.read_indices(*node.values, context),
                       problem.packing ? key_offsets : row_bounds(*node.values));
  }
}

}  // namespace attnkit
