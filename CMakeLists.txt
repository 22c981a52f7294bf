# Builds libdecodeops.so, which registers every op. pip runs this file. docs/install.md runs it by hand.
cmake_minimum_required(VERSION 3.25)
project(decodeops LANGUAGES CXX)

include(cmake/Torch.cmake)
include(cmake/Nvcc.cmake)
include(cmake/Architectures.cmake)
include(cmake/Flags.cmake)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cu csrc/*.cpp)
add_library(decodeops MODULE ${sources})
target_include_directories(decodeops PRIVATE csrc)
target_compile_definitions(decodeops PRIVATE DECODEOPS_NAMESPACE=decodeops)
target_compile_options(decodeops PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${DECODEOPS_GENCODE_FLAGS}>")
target_link_libraries(decodeops PRIVATE decodeops::torch ${CMAKE_DL_LIBS})

set_property(SOURCE csrc/binding/backend.cpp csrc/core/gpu.cu PROPERTY COMPILE_DEFINITIONS
  DECODEOPS_ARCHITECTURES="${DECODEOPS_ARCHITECTURES}"
  DECODEOPS_CUDA_VERSION="${CMAKE_CUDA_COMPILER_VERSION}"
  DECODEOPS_TORCH_TARGET="${DECODEOPS_TORCH_TARGET}")

install(TARGETS decodeops LIBRARY DESTINATION decodeops)
