option(ATTNKIT_TRAP_DEADLOCKS "Make a stuck barrier wait trap; always on in Debug builds" OFF)
option(ATTNKIT_RACECHECK "Build slow Hopper kernels that compute-sanitizer's racecheck can follow" OFF)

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

file(GLOB common_sources CONFIGURE_DEPENDS *.cpp decode/*.cpp decode/*.cu gather/*.cpp
  gather/*.cu ops/*.cpp ops/*.cu
  runtime/*.cpp runtime/*.cu schedule/*.cpp softmax/*.cpp softmax/*.cu)
add_library(attnkit_cuda_common OBJECT ${common_sources})
# Later GPUs need the PTX of 9.0, as only that waits for a kernel which it was allowed to overlap.
set_target_properties(attnkit_cuda_common PROPERTIES CUDA_ARCHITECTURES "80-virtual;90")

file(GLOB_RECURSE general_sources CONFIGURE_DEPENDS
  general/*.cpp general/*.cu linear/*.cpp linear/*.cu sm80/*.cpp sm80/*.cu top_keys/*.cu)
add_library(attnkit_cuda_general OBJECT ${general_sources})
# One pass of the front end serves Hopper and, through the PTX, every other GPU.
set_target_properties(attnkit_cuda_general PROPERTIES CUDA_ARCHITECTURES OFF)
target_compile_options(attnkit_cuda_general PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_80,code=[compute_80,sm_90]>")

file(GLOB_RECURSE sm90_sources CONFIGURE_DEPENDS sm90/*.cpp sm90/*.cu)
add_library(attnkit_cuda_sm90 OBJECT ${sm90_sources} ${kernel_sources})
set_target_properties(attnkit_cuda_sm90 PROPERTIES CUDA_ARCHITECTURES OFF)
target_compile_options(attnkit_cuda_sm90 PRIVATE
  $<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a>)

foreach(part attnkit_cuda_common attnkit_cuda_general attnkit_cuda_sm90)
  target_link_libraries(${part} PRIVATE attnkit_cuda_options)
  target_sources(attnkit PRIVATE $<TARGET_OBJECTS:${part}>)
endforeach()
target_link_libraries(attnkit PRIVATE CUDA::cudart_static)
