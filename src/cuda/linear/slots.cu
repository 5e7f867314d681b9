// Finds the entries of a step that name a slot out of range, or one that another entry names.
#include "cuda/linear/slots.cuh"
#include "cuda/ops/claims.cuh"
#include "cuda/runtime/strided.cuh"

namespace attnkit::gpu::linear {
namespace {

/// An entry has `each` names of slots: first its own, then one for each token if there are those.
struct Names {
  Slots slots;
  SlotArray of_tokens;
  int entries, each;
  Claims claims;  ///< if there are too many names to compare

  /// Padding names nothing.
  ATTNKIT_DEVICE std::int64_t at(int entry, int name) const {
    const std::int64_t own = slots.own.at(entry);
    const std::int64_t slot = name == 0 ? own : of_tokens.at(entry, name - 1);
    return own == Slots::kPadding ? own : slot;
  }

  ATTNKIT_DEVICE bool include(int entry, std::int64_t slot) const {
    bool found = false;
    for (int name = 0; name < each; ++name) found |= at(entry, name) == slot;
    return found;
  }

  /// True in some thread of the block if the entry is at fault.
  ATTNKIT_DEVICE bool find_fault(int entry) const {
    bool found = false;
    for (int name = threadIdx.x; name < each; name += blockDim.x) {
      const std::int64_t slot = at(entry, name);
      if (!slots.has(slot)) {
        found |= slot != Slots::kPadding;
      } else if (claims.exist()) {
        const Claims::Id rival = claims.rival(slot, entry, std::int64_t{entry} * each + name);
        found |= rival < static_cast<Claims::Id>(entries) &&
                 rival != static_cast<Claims::Id>(entry) && include(static_cast<int>(rival), slot);
      }
    }
    if (claims.exist()) return found;
    for (int name = threadIdx.x; name < entries * each; name += blockDim.x) {
      const std::int64_t slot = at(name / each, name % each);
      found |= include(entry, slot) && name / each != entry && slot != Slots::kPadding;
    }
    return found;
  }
};

__global__ void claim_kernel(const Names names) {
  for_each_item(std::int64_t{names.entries} * names.each, [&](std::int64_t asker) {
    const auto entry = static_cast<int>(asker / names.each);
    const std::int64_t slot = names.at(entry, static_cast<int>(asker % names.each));
    if (names.slots.has(slot)) names.claims.claim(slot, entry, asker);
  });
}

__global__ void check_kernel(const Names names, std::int64_t* checked) {
  const auto entry = static_cast<int>(blockIdx.x);
  const std::int64_t own = names.slots.own.at(entry);
  const bool is_at_fault = __syncthreads_or(names.find_fault(entry));
  if (threadIdx.x == 0) checked[entry] = is_at_fault ? names.slots.in_pool : own;
}

}  // namespace

Slots Slots::of(const LinearStepProblem& problem, Queue& queue) {
  const int entries = problem.attention.batch();
  Slots slots{SlotArray::of(problem.slots), problem.state->shape[0], entries,
              problem.token_slots.has_value()};
  if (!problem.token_slots && entries <= kMostCompared) return slots;

  Names names{slots,
              SlotArray::of(problem.token_slots),
              entries,
              1 + (problem.token_slots ? problem.attention.q_len() : 0),
              {}};
  const std::int64_t all = std::int64_t{entries} * names.each;
  if (all > kMostCompared) {
    names.claims = Claims::of(slots.in_pool, all, queue);
    queue.launch(claim_kernel, queue.grid_for(all), names);
  }
  auto* checked = queue.scratch<std::int64_t>(entries);
  queue.launch(check_kernel, {entries, all > kMostCompared ? kWarpSize : kMostCompared}, names,
               checked);
  slots.own = {reinterpret_cast<const std::int32_t*>(checked), 2, 0, true};
  slots.compared = 0;
  return slots;
}

}  // namespace attnkit::gpu::linear
