# The binding uses only the C ABIs of tvm-ffi and XLA, so Python is needed only to find packages.
find_package(Python REQUIRED COMPONENTS Interpreter)
foreach(name tvm_ffi jaxlib)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE ${name}_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endforeach()
if(NOT tvm_ffi_package)
  message(FATAL_ERROR "attnkit: ${Python_EXECUTABLE} has no apache-tvm-ffi. Install it, set "
                      "Python_EXECUTABLE, or pass -DATTNKIT_PYTHON=OFF for the C++ library alone.")
endif()

file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
add_library(attnkit_native MODULE ${binding_sources})
set_target_properties(attnkit_native PROPERTIES
  PREFIX "" OUTPUT_NAME _native SUFFIX .so
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
  SKIP_BUILD_RPATH ON)  # Importing tvm_ffi has already loaded libtvm_ffi.so.
target_include_directories(attnkit_native PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(attnkit_native SYSTEM PRIVATE ${tvm_ffi_package}/include)
target_link_libraries(attnkit_native PRIVATE
  attnkit ${tvm_ffi_package}/lib/libtvm_ffi.so ${CMAKE_DL_LIBS})
if(jaxlib_package)
  target_sources(attnkit_native PRIVATE xla/handlers.cpp)
  set_source_files_properties(xla/handlers.cpp PROPERTIES
    COMPILE_OPTIONS "-isystem;${jaxlib_package}/include")
else()
  message(WARNING "attnkit: ${Python_EXECUTABLE} has no jaxlib; building without JAX")
endif()
# Keeps the static CUDA runtime from meeting the framework's own.
target_link_options(attnkit_native PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)

install(TARGETS attnkit_native LIBRARY DESTINATION attnkit COMPONENT python)
