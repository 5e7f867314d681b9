#include "cpu/scratch.h"

#include <algorithm>
#include <cstdlib>
#include <new>
#include <string_view>

namespace attnkit::cpu {
namespace {

/// What a backward takes on about 50 threads.
constexpr std::size_t kMostSpareBytes = 128 << 20;

bool may_keep() {
  const char* setting = std::getenv("ATTNKIT_KEEP_SCRATCH");
  return setting == nullptr || std::string_view(setting) != "0";
}

void* from_heap(std::size_t bytes) {
  return operator new (bytes, std::align_val_t{SpareMemory::kAlignment});
}

void to_heap(void* memory) { operator delete (memory, std::align_val_t{SpareMemory::kAlignment}); }

}  // namespace

SpareMemory& SpareMemory::of_process() {
  // Never destroyed, as calls may still be running when the process exits.
  static auto* const spare = new SpareMemory(kMostSpareBytes);
  return *spare;
}

void* SpareMemory::take(std::size_t bytes) {
  if (!may_keep()) clear();
  if (void* memory = take_spare(bytes)) return memory;
  try {
    return from_heap(bytes);
  } catch (const std::bad_alloc&) {
    clear();
    return from_heap(bytes);
  }
}

void SpareMemory::give_back(void* memory, std::size_t bytes) noexcept {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || bytes > most_bytes_ || !may_keep()) return to_heap(memory);
  while (count_ == blocks_.size() || bytes_ + bytes > most_bytes_) to_heap(remove(0));
  blocks_[count_++] = {memory, bytes};
  bytes_ += bytes;
}

void SpareMemory::clear() noexcept {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  while (lock && count_ > 0) to_heap(remove(count_ - 1));
}

void* SpareMemory::take_spare(std::size_t bytes) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return nullptr;
  for (std::size_t index = count_; index-- > 0;) {
    if (blocks_[index].bytes == bytes) return remove(index);
  }
  return nullptr;
}

void* SpareMemory::remove(std::size_t index) {
  const Block block = blocks_[index];
  std::shift_left(blocks_.begin() + index, blocks_.begin() + count_--, 1);
  bytes_ -= block.bytes;
  return block.memory;
}

}  // namespace attnkit::cpu
