#include "cpu/instruction_set.h"

#ifdef ATTNKIT_WITH_AMX
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <cstdlib>
#include <span>
#include <string>

#include "attnkit/error.h"

namespace attnkit::cpu {
namespace {

/// Slowest first. Each needs all that the ones before it need.
constexpr InstructionSet kSets[] = {
    {"generic", &generic::kKernels},
#ifdef __x86_64__
    {"avx2", &avx2::kKernels},
    {"avx512", &avx512::kKernels},
#endif
#ifdef ATTNKIT_WITH_AMX
    {"amx", &avx512::kKernels, &amx::kAttention},
#endif
};

#ifdef ATTNKIT_WITH_AMX
/// Linux kills a process that touches the tile registers without having asked for them.
bool obtain_amx() {
  constexpr unsigned kAmxBf16AndTile = 1U << 22 | 1U << 24, kAvx512Bf16 = 1U << 5;
  constexpr unsigned kTileConfig = 17, kTileData = 18, kRequestPermission = 0x1023;
  constexpr unsigned kTileState = 1U << kTileConfig | 1U << kTileData;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __cpuid_count(7, 0, eax, ebx, ecx, edx);
  if ((edx & kAmxBf16AndTile) != kAmxBf16AndTile) return false;
  __cpuid_count(7, 1, eax, ebx, ecx, edx);
  if ((eax & kAvx512Bf16) == 0) return false;
  asm volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
  if ((eax & kTileState) != kTileState) return false;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::size_t count_available() {
#ifdef __x86_64__
  // Every processor with AVX2 and FMA also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 1;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return 2;
  }
#endif
#ifdef ATTNKIT_WITH_AMX
  if (!obtain_amx()) return 3;
#endif
  return std::size(kSets);
}

std::span<const InstructionSet> available_instruction_sets() {
  static const std::size_t kCount = count_available();
  return {kSets, kCount};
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
