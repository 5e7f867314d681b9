// Picks the tile kernels for this processor.
#pragma once

#include <string_view>
#include <type_traits>

#include "cpu/kernels.h"

namespace attnkit::cpu {

struct InstructionSet {
  std::string_view name;
  const KernelSet* kernels;
  const AttentionKernels<float>* bf16_attention = nullptr;  ///< on a matrix unit

  /// Null if queries of this dtype are left to the vector kernels.
  [[nodiscard]] const AttentionKernels<float>* matrix_unit_for(DType dtype) const {
    return dtype == DType::kBFloat16 ? bf16_attention : nullptr;
  }
};

InstructionSet fastest_instruction_set();

/// The one that ATTNKIT_CPU_ISA names at this moment, else the fastest.
InstructionSet chosen_instruction_set();

template <class T>
const TileKernels<T>& chosen_kernels() {
  if constexpr (std::is_same_v<T, float>) {
    return chosen_instruction_set().kernels->fp32;
  } else {
    return chosen_instruction_set().kernels->fp64;
  }
}

/// The kernels for the units that are copied into tiles, whose queries have this dtype.
template <class T>
const AttentionKernels<T>& chosen_attention(DType dtype) {
  if constexpr (std::is_same_v<T, float>) {
    if (const auto* kernels = chosen_instruction_set().matrix_unit_for(dtype)) return *kernels;
  }
  return chosen_kernels<T>().attention;
}

}  // namespace attnkit::cpu
