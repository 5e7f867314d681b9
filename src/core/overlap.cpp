// A common byte lies some steps up from the lowest byte of one array, and some steps down from the
// highest byte of the other. So it exists if steps of both add up to the distance between those.
#include "core/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "core/dispatch.h"

namespace attnkit {
namespace {

/// From none to `most` steps of one length.
struct Steps {
  std::int64_t length, most;
};

/// In order of length. Kinds that leave no gaps between them become one, so that an ordinary layout
/// leaves the search almost no choice.
std::vector<Steps> steps_of(const TensorView& first, const TensorView& second) {
  std::vector<Steps> axes;
  for (const TensorView* array : {&first, &second}) {
    for (int axis = 0; axis < array->rank; ++axis) {
      const Steps along{std::abs(array->strides[axis]) * size_of(array->dtype),
                        array->shape[axis] - 1};
      if (along.length > 0 && along.most > 0) axes.push_back(along);
    }
  }
  std::ranges::sort(axes, {}, &Steps::length);

  std::vector<Steps> kinds{{1, size_of(first.dtype) + size_of(second.dtype) - 2}};
  for (const Steps& along : axes) {
    Steps& shorter = kinds.back();
    const std::int64_t ratio = along.length / shorter.length;
    if (along.length % shorter.length == 0 && ratio <= shorter.most + 1) {
      shorter.most += ratio * along.most;
    } else {
      kinds.push_back(along);
    }
  }
  return kinds;
}

/// Also true once `tries` have run out.
bool add_up_to(std::int64_t distance, std::span<const Steps> kinds, int& tries) {
  if (kinds.empty()) return distance == 0;
  const Steps& longest = kinds.back();
  const std::span<const Steps> others = kinds.first(kinds.size() - 1);
  std::int64_t reach = 0;
  for (const Steps& steps : others) reach += steps.length * steps.most;
  for (std::int64_t count = std::min(distance / longest.length, longest.most);
       count >= 0 && distance - count * longest.length <= reach; --count) {
    if (--tries < 0 || add_up_to(distance - count * longest.length, others, tries)) return true;
  }
  return false;
}

}  // namespace

bool share_memory(const TensorView& first, const TensorView& second) {
  if (first.device != second.device || first.device == kNoDevice) return false;
  const Bytes of_first = Bytes::of(first), of_second = Bytes::of(second);
  if (!of_first.meets(of_second)) return false;
  if (first.elements() == 0 || second.elements() == 0) return false;
  int tries = 1 << 22;
  return add_up_to(of_second.highest - of_first.lowest, steps_of(first, second), tries);
}

void UpdatedArray::expect_interleaved(std::string_view name, const TensorView& other) const {
  if (share_memory(array_.view(), other)) {
    refuse(name, "memory of its own", text("an array that overlaps ", array_.name()));
  }
}

}  // namespace attnkit
