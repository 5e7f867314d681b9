// Picks the tile kernels for this processor.
#pragma once

#include <string_view>
#include <type_traits>

#include "cpu/kernels.h"

namespace attnkit::cpu {

struct InstructionSet {
  std::string_view name;
  const KernelSet* kernels;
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

}  // namespace attnkit::cpu
