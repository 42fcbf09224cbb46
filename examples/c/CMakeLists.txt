# hlprims build kernels.toml -o bundle
# cmake -B build -DCMAKE_PREFIX_PATH="$PWD/bundle" && cmake --build build && build/edges
cmake_minimum_required(VERSION 3.16)
project(edges C)

find_package(mynet REQUIRED)

add_executable(edges edges.c)
target_link_libraries(edges PRIVATE mynet::mynet)

add_executable(edges_static edges.c)
target_link_libraries(edges_static PRIVATE mynet::static)
