# Compiles the kernels as host C++ into libdecodeops_emulated.so, which registers every op for CPU tensors
# under torch.ops.decodeops_emulated. Headers in this folder take the place of their namesakes in csrc/.
cmake_minimum_required(VERSION 3.25)
project(decodeops_emulated LANGUAGES CXX)

cmake_path(SET root NORMALIZE "${CMAKE_CURRENT_SOURCE_DIR}/../..")
include("${root}/cmake/Torch.cmake")
include("${root}/cmake/CudaHeaders.cmake")

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS "${root}/csrc/*.cu")
file(GLOB_RECURSE bindings CONFIGURE_DEPENDS "${root}/csrc/*.cpp")
list(FILTER kernels EXCLUDE REGEX "csrc/core/|many_rows/search\\.cu$")
list(FILTER bindings EXCLUDE REGEX "binding/backend\\.cpp$")
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)

add_library(decodeops_emulated MODULE ${kernels} ${bindings} backend.cpp block.cpp cublas.cpp host_link.cpp
  tile_search.cpp)
set_target_properties(decodeops_emulated PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
target_include_directories(decodeops_emulated PRIVATE . "${root}/csrc")
target_compile_definitions(decodeops_emulated PRIVATE DECODEOPS_NAMESPACE=decodeops_emulated)
# A misaligned access faults on a GPU, so it stops the emulator too. Fortified longjmp refuses to switch stacks.
target_compile_options(decodeops_emulated PRIVATE
  -O1 -fno-strict-aliasing -U_FORTIFY_SOURCE -fsanitize=alignment -fsanitize-undefined-trap-on-error)
target_link_libraries(decodeops_emulated PRIVATE decodeops::torch decodeops::cuda_headers)
