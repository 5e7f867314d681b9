target_sources(attnkit PRIVATE
  arrays.cpp
  backend.cpp
  backward.cpp
  cache.cpp
  forward.cpp
  instruction_set.cpp
  key_source.cpp
  linear/attention.cpp
  linear/pieces.cpp
  linear/step.cpp
  merge.cpp
  mla.cpp
  modifier_gradients.cpp
  schedule.cpp
  thread_pool.cpp
  visibility.cpp
  workers.cpp)

# Compiles the tile kernels for one instruction set; further arguments are its compiler flags.
function(attnkit_add_tile_kernels target isa)
  add_library(${target} OBJECT simd/kernels.cpp)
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
attnkit_add_tile_kernels(attnkit_cpu_avx2 avx2 ${avx2_flags})
attnkit_add_tile_kernels(attnkit_cpu_avx512 avx512 ${avx2_flags}
                         -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
target_sources(attnkit PRIVATE
  $<TARGET_OBJECTS:attnkit_cpu_avx2> $<TARGET_OBJECTS:attnkit_cpu_avx512>)

if(ATTNKIT_TESTS)
  # Without optimisation, any shared inline function that the kernels call shows up as a symbol.
  enable_testing()
  attnkit_add_tile_kernels(attnkit_cpu_unoptimised avx2 ${avx2_flags} -O0)
  add_test(NAME CpuKernels.DefineNothingOutsideTheirNamespace
           COMMAND sh -c "symbols=$(\"$0\" --defined-only \"$1\") &&
                          ! echo \"$symbols\" | grep ' [TW] ' | grep -v 7attnkit3cpu4avx2"
                   ${CMAKE_NM} $<TARGET_OBJECTS:attnkit_cpu_unoptimised>)
endif()
