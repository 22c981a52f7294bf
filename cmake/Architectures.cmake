# Chooses the GPUs to build for: TORCH_CUDA_ARCH_LIST (a CMake or an environment variable), else the
# visible ones, else Hopper. Sets DECODEOPS_GENCODE_FLAGS, and DECODEOPS_ARCHITECTURES for messages.
include_guard()

function(requested_architectures result)
  set(request "${TORCH_CUDA_ARCH_LIST}")
  if(NOT request)
    set(request "$ENV{TORCH_CUDA_ARCH_LIST}")
  endif()
  string(REGEX MATCHALL "[^ ;]+" entries "${request}")
  list(TRANSFORM entries REPLACE "^Ampere$" "8.0;8.6+PTX")
  list(TRANSFORM entries REPLACE "^Ada$" "8.9+PTX")
  list(TRANSFORM entries REPLACE "^Hopper$" "9.0+PTX")
  list(TRANSFORM entries REPLACE "^Blackwell$" "10.0;12.0+PTX")
  set(${result} ${entries} PARENT_SCOPE)
endfunction()

# Leaves out GPUs that are too old, such as one that only drives a display.
function(visible_architectures result)
  set(entries ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
  list(FILTER entries INCLUDE REGEX "^([89]|[1-9][0-9])[0-9](-real)?$")
  list(TRANSFORM entries REPLACE "^([0-9]+)([0-9])(-real)?$" "\\1.\\2")
  set(${result} ${entries} PARENT_SCOPE)
endfunction()

block(PROPAGATE DECODEOPS_GENCODE_FLAGS DECODEOPS_ARCHITECTURES)
  requested_architectures(entries)
  if(NOT entries)
    visible_architectures(entries)
  endif()
  if(NOT entries)
    set(entries 9.0)
  endif()

  set(codes "")
  foreach(entry IN LISTS entries)
    if(NOT entry MATCHES "^([0-9]+)\\.([0-9])([af]?)(\\+PTX)?$" OR CMAKE_MATCH_1 LESS 8)
      message(FATAL_ERROR
        "TORCH_CUDA_ARCH_LIST must list architectures from 8.0 on, as in \"8.0;9.0+PTX\", got \"${entry}\".")
    endif()
    set(number ${CMAKE_MATCH_1}${CMAKE_MATCH_2})
    if(number EQUAL 90)
      list(APPEND codes sm_90a)
    else()
      list(APPEND codes sm_${number}${CMAKE_MATCH_3})
    endif()
    if(CMAKE_MATCH_4)
      list(APPEND codes compute_${number})  # With a suffix, it would not run on later GPUs
    endif()
  endforeach()
  list(REMOVE_DUPLICATES codes)

  list(TRANSFORM codes REPLACE "^[a-z]+_(.+)$" "--generate-code=arch=compute_\\1,code=\\0"
    OUTPUT_VARIABLE DECODEOPS_GENCODE_FLAGS)
  list(JOIN codes " " DECODEOPS_ARCHITECTURES)
endblock()
message(STATUS "Building for ${DECODEOPS_ARCHITECTURES}")
