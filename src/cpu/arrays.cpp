#include "cpu/arrays.h"

#include <algorithm>
#include <cstring>

#include "core/checks.h"
#include "cpu/workers.h"

namespace attnkit::cpu {
namespace {

/// Calls `visit(index)` in parallel for the start of each row along the last of four axes.
template <class Visit>
void for_each_row(const TensorView& array, const Context& context, Visit visit) {
  if (array.elements() == 0) return;
  const std::int64_t rows = row_count(array);
  Workers::for_elements(context, array.elements())
      .for_each(ceil_div(rows, kTileSize), [&](int /*worker*/, std::int64_t task) {
        const std::int64_t end = std::min(rows, (task + 1) * kTileSize);
        for (std::int64_t row = task * kTileSize; row < end; ++row) visit(row_index(array, row));
      });
}

}  // namespace

TensorView slice(TensorView array, int axis, std::int64_t begin, std::int64_t end) {
  Index first{};
  first[axis] = begin;
  array.data = array.elements() > 0 && begin < end ? address_of(array, first) : nullptr;
  array.shape[axis] = end - begin;
  return array;
}

void fill(const TensorView& array, double value, const Context& context) {
  const std::int64_t length = array.rank == 4 ? array.shape[3] : 1, step = array.strides[3];
  for_each_row(array, context, [&](const Index& index) {
    std::byte* row = address_of(array, index);
    if (value == 0 && step == 1) {
      std::memset(row, 0, length * size_of(array.dtype));
    } else {
      for (std::int64_t at = 0; at < length; ++at) write_real(row, array.dtype, at * step, value);
    }
  });
}

void copy(const TensorView& from, const TensorView& to, const Context& context) {
  for_each_row(to, context, [&](const Index& index) {
    const std::byte* source = address_of(from, index);
    std::byte* target = address_of(to, index);
    for (std::int64_t at = 0; at < to.shape[3]; ++at) {
      const auto value = read_real<double>(source, from.dtype, at * from.strides[3]);
      write_real(target, to.dtype, at * to.strides[3], value);
    }
  });
}

TemporaryArray::TemporaryArray(const TensorView& like, DType dtype)
    : memory_(allocate<std::byte>(like.elements() * size_of(dtype))), view_(packed(like)) {
  view_.data = memory_.get();
  view_.dtype = dtype;
}

}  // namespace attnkit::cpu
