#include "cpu/instruction_set.h"

#include <array>
#include <cstdlib>
#include <span>
#include <string>

#include "attnkit/error.h"

namespace attnkit::cpu {
namespace {

/// Slowest first.
std::span<const InstructionSet> available_instruction_sets() {
#ifdef __x86_64__
  static constexpr std::array<InstructionSet, 3> kSets{
      {{"generic", &generic::kKernels}, {"avx2", &avx2::kKernels}, {"avx512", &avx512::kKernels}}};
  // Every processor with AVX2 and FMA also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return {kSets.data(), 1};
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return {kSets.data(), 2};
  }
#else
  static constexpr std::array<InstructionSet, 1> kSets{{{"generic", &generic::kKernels}}};
#endif
  return kSets;
}

}  // namespace

InstructionSet fastest_instruction_set() { return available_instruction_sets().back(); }

InstructionSet chosen_instruction_set() {
  const char* forced = std::getenv("ATTNKIT_CPU_ISA");
  if (forced == nullptr || *forced == '\0') return fastest_instruction_set();
  std::string names;
  for (const InstructionSet& set : available_instruction_sets()) {
    if (set.name == forced) return set;
    names.append(names.empty() ? "" : ", ").append(set.name);
  }
  throw ValueError("ATTNKIT_CPU_ISA: expected one that this processor has (" + names + "), got '" +
                   forced + "'");
}

}  // namespace attnkit::cpu
