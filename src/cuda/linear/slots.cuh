// Which states of a pool the entries of a step read and write.
#pragma once

#include "core/linear/problem.h"
#include "cuda/ptx/instructions.cuh"
#include "cuda/runtime/queue.h"

namespace attnkit::gpu::linear {

/// [entries] or [entries, tokens], of int32 or int64.
struct SlotArray {
  /// A slot on its way from memory. Unlike `read_index`, only `value` waits for it.
  struct Words {
    std::int32_t low = 0, high = 0;
  };

  const std::int32_t* words = nullptr;
  std::int64_t entry_stride = 0, token_stride = 0;
  bool is_wide = false;

  static SlotArray of(const OptionalTensor& array) {
    if (!array) return {};
    const int width = array->dtype == DType::kInt64 ? 2 : 1;
    return {static_cast<const std::int32_t*>(array->data), width * array->strides[0],
            array->rank > 1 ? width * array->strides[1] : 0, width == 2};
  }

  ATTNKIT_DEVICE Words fetch(unsigned entry, unsigned token = 0) const {
    const std::int32_t* first = words + entry * entry_stride + token * token_stride;
    return {first[0], is_wide ? first[1] : 0};
  }

  ATTNKIT_DEVICE std::int64_t value(Words fetched) const {
    return is_wide ? bits_as<std::int64_t>(fetched) : fetched.low;
  }

  ATTNKIT_DEVICE std::int64_t at(int entry, int token = 0) const {
    return value(fetch(entry, token));
  }
};

struct Slots {
  static constexpr int kPadding = -1, kMostCompared = 512;

  SlotArray own;
  std::int64_t in_pool;
  /// The step's blocks have to compare their own slot with those of so many entries.
  int compared;
  bool are_for_tokens;

  /// If that is not enough, launches a check. An entry that names a slot out of range, or another
  /// entry's, then has an own slot out of range.
  static Slots of(const LinearStepProblem& problem, Queue& queue);

  ATTNKIT_DEVICE bool has(std::int64_t slot) const { return slot >= 0 && slot < in_pool; }
};

/// A block's slot on its way from memory, with those of the entries to compare it with.
template <int kThreads>
class FetchedSlot {
 public:
  ATTNKIT_DEVICE FetchedSlot(const Slots& slots, int entry) : slots_(slots), entry_(entry) {
#pragma unroll
    for (int i = kOthers; i >= 0; --i) words_[i] = slots.own.fetch(entry_at(i));
  }

  /// Out of range in each thread that finds it shared.
  ATTNKIT_DEVICE std::int64_t value() const {
    const auto slot_at = [&](int i) {
      return slots_.own.value({unhoisted(words_[i].low), words_[i].high});
    };
    const std::int64_t slot = slot_at(kOthers);
    bool is_shared = false;
#pragma unroll
    for (int i = 0; i < kOthers; ++i) is_shared |= (entry_at(i) != entry_) & (slot_at(i) == slot);
    return is_shared && slot != Slots::kPadding ? slots_.in_pool : slot;
  }

 private:
  static constexpr int kOthers = Slots::kMostCompared / kThreads;

  /// The last is always the block's own: a load that is known to be uniform is awaited at once.
  ATTNKIT_DEVICE int entry_at(int i) const {
    const int number = i * kThreads + static_cast<int>(threadIdx.x);
    return number < slots_.compared ? number : entry_;
  }

  const Slots& slots_;
  int entry_;
  SlotArray::Words words_[kOthers + 1];
};

}  // namespace attnkit::gpu::linear
