#include "cpu/pages.h"

#include <sys/mman.h>

#include <cstdint>
#include <vector>

#include "cpu/workers.h"

namespace attnkit::cpu {

#ifdef MADV_POPULATE_WRITE
namespace {

/// A multiple of every page size, and what one task maps.
constexpr std::int64_t kRunBytes = 256 << 10;

bool has_no_gaps(const TensorView& array) {
  std::int64_t last = 0;
  for (int axis = 0; axis < array.rank; ++axis) {
    if (array.strides[axis] < 0) return false;
    last += (array.shape[axis] - 1) * array.strides[axis];
  }
  return last + 1 == array.elements();
}

bool is_unmapped(std::byte* page) {
  unsigned char flags = 0;
  return mincore(page, 1, &flags) == 0 && (flags & 1) == 0;
}

}  // namespace

void map_pages(std::initializer_list<TensorView> results, const Context& context) {
  std::vector<std::byte*> runs;
  for (const TensorView& array : results) {
    if (!has_no_gaps(array)) continue;
    const std::int64_t bytes = array.elements() * size_of(array.dtype);
    const auto unaligned = -reinterpret_cast<std::uintptr_t>(array.data) % kRunBytes;
    for (auto at = static_cast<std::int64_t>(unaligned); at + kRunBytes <= bytes; at += kRunBytes) {
      std::byte* run = static_cast<std::byte*>(array.data) + at;
      if (is_unmapped(run)) runs.push_back(run);
    }
  }
  Workers::for_elements(context, std::ssize(runs) * kRunBytes)
      .for_each(std::ssize(runs), [&](int /*worker*/, std::int64_t run) {
        // Linux refuses this before 5.14, and the pages then arrive as they are written.
        madvise(runs[run], kRunBytes, MADV_POPULATE_WRITE);
      });
}
#else
void map_pages(std::initializer_list<TensorView> /*results*/, const Context& /*context*/) {}
#endif

}  // namespace attnkit::cpu
