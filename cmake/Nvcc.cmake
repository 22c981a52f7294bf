# Enables CUDA with the nvcc that cuda_toolkit.py finds, unless CMAKE_CUDA_COMPILER names one.
include_guard()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

if(NOT CMAKE_CUDA_COMPILER)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/cuda_toolkit.py" nvcc
    OUTPUT_VARIABLE nvcc OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "CUDA compiler" FORCE)
endif()

# NVIDIA's PyPI packages keep the runtime in lib/, while their nvcc looks in lib64/.
cmake_path(GET CMAKE_CUDA_COMPILER PARENT_PATH nvcc_folder)
if(EXISTS "${nvcc_folder}/../lib/libcudart_static.a")
  string(APPEND CMAKE_CUDA_FLAGS " -L\"${nvcc_folder}/../lib\"")
endif()

set(CMAKE_CUDA_ARCHITECTURES OFF)       # Architectures.cmake writes the flags
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # So that torch's CUDA version need not be ours
enable_language(CUDA)
