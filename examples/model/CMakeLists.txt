# python ../resnet18.py .
# hlprims compile resnet18.onnx -o resnet18 --shape image=1x3x224x224
# cmake -B build -DCMAKE_PREFIX_PATH="$PWD/resnet18" && cmake --build build && build/classify photo.ppm
cmake_minimum_required(VERSION 3.16)
project(classify C)

find_package(resnet18 0.1 REQUIRED)

add_executable(classify classify.c)
target_compile_definitions(classify PRIVATE WEIGHTS="${resnet18_WEIGHTS}")
target_link_libraries(classify PRIVATE resnet18::static)
