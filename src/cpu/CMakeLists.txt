target_sources(attnkit PRIVATE
  arrays.cpp
  backend.cpp
  backward.cpp
  forward.cpp
  instruction_set.cpp
  merge.cpp
  schedule.cpp
  thread_pool.cpp
  visibility.cpp
  workers.cpp)

# Compiles the tile kernels for one instruction set; further arguments are its compiler flags.
function(attnkit_add_tile_kernels isa)
  set(target attnkit_cpu_${isa})
  add_library(${target} OBJECT simd/kernels.cpp)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(${target} PRIVATE ATTNKIT_ISA=${isa})
  # Vectors never cross the library's boundary, so warnings about their calling convention are noise.
  target_compile_options(${target} PRIVATE -ffp-contract=fast -Wno-psabi ${ARGN})
  target_sources(attnkit PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

attnkit_add_tile_kernels(generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  attnkit_add_tile_kernels(avx2 -mavx2 -mfma -mf16c)
  attnkit_add_tile_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c
                           -mprefer-vector-width=512)
endif()
