// Scratch memory, which each call leaves for the next. malloc would return much of it to the
// system, and on many threads faulting it in again can take as long as the arithmetic.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <type_traits>

namespace attnkit::cpu {

/// The blocks that were given back last. No thread waits for another, which a fork may have lost:
/// it goes to the heap instead.
class SpareMemory {
 public:
  static constexpr std::size_t kAlignment = 64;

  explicit SpareMemory(std::size_t most_bytes) : most_bytes_(most_bytes) {}
  ~SpareMemory() { clear(); }
  SpareMemory(const SpareMemory&) = delete;
  SpareMemory& operator=(const SpareMemory&) = delete;

  static SpareMemory& of_process();

  [[nodiscard]] void* take(std::size_t bytes);
  void give_back(void* memory, std::size_t bytes) noexcept;
  void clear() noexcept;

  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  struct Block {
    void* memory;
    std::size_t bytes;
  };

  void* take_spare(std::size_t bytes);
  void* remove(std::size_t index);

  std::mutex mutex_;
  std::array<Block, 1024> blocks_{};  ///< oldest first; a worker takes about ten
  std::size_t count_ = 0, bytes_ = 0, most_bytes_;
};

struct GiveBack {
  std::size_t bytes = 0;

  void operator()(void* memory) const { SpareMemory::of_process().give_back(memory, bytes); }
};

/// Uninitialised memory: pages that a call never touches cost nothing.
template <class T>
using Buffer = std::unique_ptr<T[], GiveBack>;

template <class T>
Buffer<T> allocate(std::int64_t count) {
  static_assert(std::is_trivial_v<T> && alignof(T) <= SpareMemory::kAlignment);
  std::size_t bytes = 0;
  if (__builtin_mul_overflow(count, sizeof(T), &bytes)) throw std::bad_alloc();
  return {static_cast<T*>(SpareMemory::of_process().take(bytes)), GiveBack{bytes}};
}

}  // namespace attnkit::cpu
