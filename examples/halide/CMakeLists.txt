# With the Python that has hlprims active:
# cmake -B build && cmake --build build && build/layer
cmake_minimum_required(VERSION 3.28)
project(layer CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(Python 3 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Halide REQUIRED COMPONENTS Python)

add_halide_generator(hlprims SOURCES generators.py)
add_halide_runtime(runtime)

set(layer problem=ic8oc16ih6kh3ph1 layout=channels_last algorithm=direct bias=true post=relu)
add_halide_library(pack FROM hlprims GENERATOR conv PARAMS ${layer} stage=pack_w USE_RUNTIME runtime)
add_halide_library(conv FROM hlprims GENERATOR conv PARAMS ${layer} stage=packed USE_RUNTIME runtime)

add_executable(layer layer.cpp)
target_link_libraries(layer PRIVATE pack conv)
