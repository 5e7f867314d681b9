add_executable(attnkit_cuda_tests advice_test.cpp decode_schedule_test.cpp pieces_test.cpp
  prefill_schedule_test.cpp relay_test.cpp tile_lists_test.cpp tiling_test.cpp
  top_keys_pass_test.cpp)
if(TARGET attnkit_cuda_sm90)
  target_sources(attnkit_cuda_tests PRIVATE dispatch_test.cpp tile_layer_test.cu)
  target_compile_definitions(attnkit_cuda_tests PRIVATE ATTNKIT_DOCS="${PROJECT_SOURCE_DIR}/docs")
  attnkit_generate_code(attnkit_cuda_tests 90a OFF 90a)
else()
  target_sources(attnkit_cuda_tests PRIVATE without_hopper_test.cpp)
endif()
target_link_libraries(attnkit_cuda_tests PRIVATE attnkit attnkit_cuda_options GTest::gtest_main)
gtest_discover_tests(attnkit_cuda_tests DISCOVERY_MODE PRE_TEST)
