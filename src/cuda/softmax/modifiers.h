// What happens to a score between the product and the softmax, as kernels are told it.
#pragma once

#include <cstdint>

#include "core/attention/dropout.h"
#include "core/attention/problem.h"
#include "core/elements.h"
#include "cuda/softmax/features.h"

namespace attnkit::gpu {

/// Broadcasts to [sequences, heads, queries, keys].
struct ScoreArray {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::int64_t sequence_stride = 0, head_stride = 0, query_stride = 0, key_stride = 0;

  static ScoreArray of(const OptionalTensor& array) {
    if (!array) return {};
    const auto stride = [&](int axis) { return axis < array->rank ? array->strides[axis] : 0; };
    return {array->data, array->dtype, stride(0), stride(1), stride(2), stride(3)};
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE std::int64_t offset(int sequence, int head) const {
    return sequence * sequence_stride + head * head_stride;
  }

  /// For an array with no query or key axis.
  [[nodiscard]] ATTNKIT_HOST_DEVICE float value(int sequence, int head) const {
    return read_real<float>(data, dtype, offset(sequence, head));
  }
};

/// One value for each head.
struct HeadValues {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::int64_t stride = 0;

  static HeadValues of(const OptionalTensor& array) {
    return array ? HeadValues{array->data, array->dtype, array->strides[0]} : HeadValues{};
  }

  ATTNKIT_HOST_DEVICE float operator[](int head) const {
    return read_real<float>(data, dtype, head * stride);
  }
};

struct ScoreModifiers {
  Features features = Features::kPlain;  ///< those of the call
  /// A kernel's logits are its scores times this: 1, or what `unit_of` gives.
  float unit = 1.0F;
  float scale = 1.0F;
  float softcap = 0.0F;  ///< 0 when off
  ScoreArray alibi_slopes;
  ScoreArray bias;  ///< fp32, or of the dtype of the queries
  std::uint32_t dropout_threshold = 0;
  float dropout_rescale = 1.0F;
  std::uint64_t seed = 0;
  const std::int64_t* seed_offset = nullptr;

  /// Whether any of `parts` is on, in a kernel that is compiled for `kFeatures`.
  template <Features kFeatures>
  [[nodiscard]] ATTNKIT_HOST_DEVICE bool has(Features parts) const {
    return has_any(kFeatures == Features::kGeneral ? features : kFeatures, parts);
  }

  [[nodiscard]] ATTNKIT_HOST_DEVICE DropoutStream dropout_stream(int sequence, int head) const {
    const std::uint64_t whole = seed + (seed_offset != nullptr ? *seed_offset : 0);
    return {whole, static_cast<std::uint32_t>(sequence), static_cast<std::uint32_t>(head)};
  }
};

}  // namespace attnkit::gpu
