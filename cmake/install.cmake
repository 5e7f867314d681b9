# The C++ package: headers, the static library, and what find_package(attnkit) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME cpp)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/attnkit)
install(TARGETS attnkit EXPORT attnkitTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/attnkit TYPE INCLUDE)
install(EXPORT attnkitTargets NAMESPACE attnkit:: DESTINATION ${package_folder})

configure_file(cmake/attnkitConfig.cmake.in attnkitConfig.cmake @ONLY)
write_basic_package_version_file(attnkitConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/attnkitConfig.cmake
              ${PROJECT_BINARY_DIR}/attnkitConfigVersion.cmake
        DESTINATION ${package_folder})
