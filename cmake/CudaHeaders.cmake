# Defines decodeops::cuda_headers, for host code that uses cuda_fp16.h and its kin. It needs no nvcc.
include_guard()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

execute_process(
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/cuda_toolkit.py" headers
  OUTPUT_VARIABLE cuda_header_folders OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(decodeops::cuda_headers INTERFACE IMPORTED)
target_include_directories(decodeops::cuda_headers INTERFACE ${cuda_header_folders})
