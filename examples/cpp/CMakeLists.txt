# Python generates two kernels while this builds. The program needs only NVIDIA's driver.
cmake_minimum_required(VERSION 3.25)

set(ARCH sm_90a CACHE STRING "sm_80, sm_86, sm_89, sm_90a, sm_100a or sm_120a")
string(REPLACE sm_ compute_ VIRTUAL_ARCH ${ARCH})
set(CMAKE_CUDA_ARCHITECTURES OFF)  # `-gencode` below names the one that the kernels are scheduled for
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CXX_STANDARD 17)

project(classify LANGUAGES CXX CUDA)
find_package(Python3 REQUIRED COMPONENTS Interpreter)

add_executable(classify main.cpp)
target_include_directories(classify PRIVATE ${CMAKE_CURRENT_BINARY_DIR} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(classify PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=${VIRTUAL_ARCH},code=${ARCH}>)

# Further arguments go to `tkdsl compile`.
function(add_kernel target name file)
  add_custom_command(
    OUTPUT ${name}.cu ${name}.h
    COMMAND Python3::Interpreter -m tkdsl compile ${file} --name ${name} --arch ${ARCH} --header ${ARGN}
    DEPENDS ${file}
    VERBATIM)
  target_sources(${target} PRIVATE ${name}.cu ${name}.h)
endfunction()

add_kernel(classify linear ${CMAKE_CURRENT_SOURCE_DIR}/../matmul.py --sig "f16[M, K], f16[K, N]:T, f16[N]")
add_kernel(classify softmax ${CMAKE_CURRENT_SOURCE_DIR}/../softmax.py --sig "f16[M, N]")
