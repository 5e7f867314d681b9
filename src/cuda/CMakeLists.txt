option(ATTNKIT_TRAP_DEADLOCKS "Make a stuck barrier wait trap; always on in Debug builds" OFF)
option(ATTNKIT_RACECHECK "Build slow Hopper kernels that compute-sanitizer's racecheck can follow" OFF)

# Or else the runtime of another toolkit may be found first, and both would be linked.
list(PREPEND CMAKE_LIBRARY_PATH ${CMAKE_CUDA_HOST_IMPLICIT_LINK_DIRECTORIES})
find_package(CUDAToolkit REQUIRED)
include(sm90/generate.cmake)
set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
attnkit_generate_wgmma(${generated}/wgmma_instructions.inc)
attnkit_generate_kernels(${generated} kernel_sources)

# What any code that uses the tile layer compiles with.
add_library(attnkit_cuda_options INTERFACE)
target_include_directories(attnkit_cuda_options INTERFACE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${generated})
target_compile_options(attnkit_cuda_options INTERFACE
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
target_compile_definitions(attnkit_cuda_options INTERFACE
  $<$<OR:$<BOOL:${ATTNKIT_TRAP_DEADLOCKS}>,$<CONFIG:Debug>>:ATTNKIT_TRAP_DEADLOCKS>
  $<$<BOOL:${ATTNKIT_RACECHECK}>:ATTNKIT_RACECHECK>)
target_link_libraries(attnkit_cuda_options INTERFACE CUDA::cudart_static)

include(${PROJECT_SOURCE_DIR}/cmake/architectures.cmake)
attnkit_find_architectures(machine_code with_ptx)

function(attnkit_add_cuda_part target)
  add_library(${target} OBJECT ${ARGN})
  target_link_libraries(${target} PRIVATE attnkit_cuda_options)
  target_sources(attnkit PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()
target_link_libraries(attnkit PRIVATE CUDA::cudart_static)

file(GLOB common_sources CONFIGURE_DEPENDS *.cpp decode/*.cpp decode/*.cu gather/*.cpp
  gather/*.cu linear/carry.cu ops/*.cpp ops/*.cu
  runtime/*.cpp runtime/*.cu schedule/*.cpp softmax/*.cpp softmax/*.cu)
attnkit_add_cuda_part(attnkit_cuda_common ${common_sources})
# From 9.0 on these may overlap the kernel before them, and only code for 9.0 then waits for it.
# So such a GPU must never get them from the PTX of 8.0.
set(before_hopper ${machine_code})
set(from_hopper ${machine_code})
list(FILTER before_hopper INCLUDE REGEX "^8.$")
list(FILTER from_hopper EXCLUDE REGEX "^8.$")
attnkit_generate_code(attnkit_cuda_common 80 ${with_ptx} ${before_hopper})
attnkit_generate_code(attnkit_cuda_common 90 ${with_ptx} ${from_hopper})

file(GLOB_RECURSE portable_sources CONFIGURE_DEPENDS
  linear/*.cpp linear/*.cu portable/*.cpp portable/*.cu top_keys/*.cu)
list(REMOVE_ITEM portable_sources ${common_sources})
attnkit_add_cuda_part(attnkit_cuda_portable ${portable_sources})
attnkit_generate_code(attnkit_cuda_portable 80 ${with_ptx} ${machine_code})

if(90 IN_LIST machine_code)
  file(GLOB_RECURSE sm90_sources CONFIGURE_DEPENDS sm90/*.cpp sm90/*.cu)
  attnkit_add_cuda_part(attnkit_cuda_sm90 ${sm90_sources} ${kernel_sources})
  attnkit_generate_code(attnkit_cuda_sm90 90a OFF 90a)
endif()

list(TRANSFORM machine_code REPLACE "^90$" 90a)
list(TRANSFORM machine_code PREPEND sm_)
if(with_ptx)
  list(APPEND machine_code PTX)
endif()
list(JOIN machine_code ", " summary)
message(STATUS "attnkit: GPU code for ${summary}")
set_property(SOURCE backend.cpp runtime/advice.cpp
  PROPERTY COMPILE_DEFINITIONS ATTNKIT_GPU_CODE="code for ${summary}")
# Only the optimiser drops the table's references to kernels that are left out.
set_source_files_properties(kernels.cpp PROPERTIES COMPILE_OPTIONS -O3
  COMPILE_DEFINITIONS ATTNKIT_WITH_HOPPER=$<TARGET_EXISTS:attnkit_cuda_sm90>)
