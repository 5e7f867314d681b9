cmake_minimum_required(VERSION 3.25)
project(attnkit_example LANGUAGES CXX)

find_package(attnkit 0.1 REQUIRED)
add_executable(decode decode.cpp)
target_link_libraries(decode PRIVATE attnkit::attnkit)
