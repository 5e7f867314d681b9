add_executable(attnkit_cuda_tests decode_schedule_test.cpp dispatch_test.cpp tile_layer_test.cu
  pieces_test.cpp prefill_schedule_test.cpp relay_test.cpp tile_lists_test.cpp tiling_test.cpp
  top_keys_pass_test.cpp)
target_compile_definitions(attnkit_cuda_tests PRIVATE ATTNKIT_DOCS="${PROJECT_SOURCE_DIR}/docs")
set_target_properties(attnkit_cuda_tests PROPERTIES CUDA_ARCHITECTURES OFF)
target_compile_options(attnkit_cuda_tests PRIVATE
  $<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a>)
target_link_libraries(attnkit_cuda_tests PRIVATE attnkit attnkit_cuda_options GTest::gtest_main)
gtest_discover_tests(attnkit_cuda_tests DISCOVERY_MODE PRE_TEST)
