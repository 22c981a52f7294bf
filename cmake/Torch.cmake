# Defines decodeops::torch: the stable C interface of the torch that Python_EXECUTABLE has installed.
# find_package(Torch) would tie the binary to one release, and to its CUDA version.
include_guard()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

set(DECODEOPS_TORCH_TARGET 2.11)
set(torch_target_code 0x020b000000000000)

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c [[
import importlib.metadata, importlib.util
print(importlib.metadata.version("torch"), *importlib.util.find_spec("torch").submodule_search_locations, sep=";")
]]
  OUTPUT_VARIABLE torch_facts OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT torch_facts)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no torch. Install it, or pass -DPython_EXECUTABLE=<path>.")
endif()
list(POP_FRONT torch_facts torch_version torch_root)
if(torch_version VERSION_LESS DECODEOPS_TORCH_TARGET)
  message(FATAL_ERROR "decodeops needs torch ${DECODEOPS_TORCH_TARGET} or later, found ${torch_version}.")
endif()
message(STATUS "Found torch ${torch_version}: ${torch_root}")

add_library(decodeops::torch INTERFACE IMPORTED)
target_include_directories(decodeops::torch INTERFACE "${torch_root}/include")
target_compile_definitions(decodeops::torch INTERFACE TORCH_TARGET_VERSION=${torch_target_code})
# libtorch.so has no symbol that we link to. Depending on it puts the CUDA half of whichever torch is
# running within reach of dlsym, even if the build saw a CPU-only one.
target_link_libraries(decodeops::torch INTERFACE
  -Wl,--push-state,--no-as-needed "${torch_root}/lib/libtorch.so" -Wl,--pop-state
  "${torch_root}/lib/libtorch_cpu.so")
