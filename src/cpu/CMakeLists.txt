target_sources(attnkit PRIVATE
  arrays.cpp
  backend.cpp
  backward.cpp
  cache.cpp
  cores.cpp
  forward.cpp
  gather.cpp
  instruction_set.cpp
  jvp.cpp
  key_source.cpp
  linear/backward.cpp
  linear/forward.cpp
  linear/pieces.cpp
  linear/step.cpp
  merge.cpp
  mla.cpp
  modifier_gradients.cpp
  pages.cpp
  rotary.cpp
  schedule.cpp
  scratch.cpp
  thread_pool.cpp
  top_keys.cpp
  visibility.cpp
  workers.cpp)

# Compiles the tile kernels for one instruction set; further arguments are its compiler flags.
function(attnkit_add_tile_kernels target isa)
  if(isa STREQUAL "amx")
    add_library(${target} OBJECT simd/amx/kernels.cpp)
  else()
    add_library(${target} OBJECT simd/kernels.cpp simd/linear/kernels.cpp)
  endif()
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(${target} PRIVATE ATTNKIT_ISA=${isa})
  # Vectors never cross the library's boundary, so warnings about their calling convention are noise.
  target_compile_options(${target} PRIVATE -ffp-contract=fast -Wno-psabi ${ARGN})
endfunction()

attnkit_add_tile_kernels(attnkit_cpu_generic generic)
target_sources(attnkit PRIVATE $<TARGET_OBJECTS:attnkit_cpu_generic>)
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  return()
endif()

set(avx2_flags -mavx2 -mfma -mf16c)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
attnkit_add_tile_kernels(attnkit_cpu_avx2 avx2 ${avx2_flags})
attnkit_add_tile_kernels(attnkit_cpu_avx512 avx512 ${avx512_flags})
target_sources(attnkit PRIVATE
  $<TARGET_OBJECTS:attnkit_cpu_avx2> $<TARGET_OBJECTS:attnkit_cpu_avx512>)

set(amx_flags ${avx512_flags} -mavx512bf16)
include(CheckCXXSourceCompiles)
set(CMAKE_REQUIRED_FLAGS -mavx512bf16)
check_cxx_source_compiles("int main() { asm(\"tilerelease\"); }" ATTNKIT_COMPILER_HAS_AMX)
unset(CMAKE_REQUIRED_FLAGS)
if(ATTNKIT_COMPILER_HAS_AMX AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  attnkit_add_tile_kernels(attnkit_cpu_amx amx ${amx_flags})
  target_sources(attnkit PRIVATE $<TARGET_OBJECTS:attnkit_cpu_amx>)
  target_compile_definitions(attnkit PRIVATE ATTNKIT_WITH_AMX)
endif()

# Without optimisation, any shared inline function that the kernels call shows up as a symbol.
function(attnkit_check_symbols isa)
  set(target attnkit_cpu_${isa}_unoptimised)
  attnkit_add_tile_kernels(${target} ${isa} ${${isa}_flags} -O0)
  add_test(NAME CpuKernels.DefineNothingOutsideTheirNamespace.${isa}
           COMMAND sh -c "symbols=$(\"$0\" --defined-only \"$@\") &&
                          ! echo \"$symbols\" | grep ' [TW] ' | grep -v 7attnkit3cpu.${isa}"
                   ${CMAKE_NM} $<TARGET_OBJECTS:${target}>
           COMMAND_EXPAND_LISTS)
endfunction()

if(ATTNKIT_TESTS)
  enable_testing()
  attnkit_check_symbols(avx2)
  if(TARGET attnkit_cpu_amx)
    attnkit_check_symbols(amx)
  endif()
endif()
