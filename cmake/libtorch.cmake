# Defines deepshard_libtorch and DEEPSHARD_LIBTORCH_VERSION, if LibTorch is found. The installed
# package runs this too. LibTorch's own CMake package demands a CUDA toolkit whenever LibTorch was
# built with one, so its CPU libraries are found directly.
find_path(LIBTORCH_INCLUDE_DIR ATen/core/Tensor.h HINTS ${TORCH_INSTALL_PREFIX}/include
          PATHS ${DEEPSHARD_LIBTORCH_HINT}/include)
find_library(LIBTORCH_CPU_LIBRARY torch_cpu HINTS ${LIBTORCH_INCLUDE_DIR}/../lib)
find_library(LIBTORCH_C10_LIBRARY c10 HINTS ${LIBTORCH_INCLUDE_DIR}/../lib)
if(NOT LIBTORCH_INCLUDE_DIR OR NOT LIBTORCH_CPU_LIBRARY OR NOT LIBTORCH_C10_LIBRARY)
  return()
endif()

set(DEEPSHARD_LIBTORCH_VERSION unknown)
foreach(deepshard_header torch/csrc/api/include/torch/version.h torch/headeronly/version.h)
  if(EXISTS ${LIBTORCH_INCLUDE_DIR}/${deepshard_header})
    file(READ ${LIBTORCH_INCLUDE_DIR}/${deepshard_header} deepshard_text)
    if(deepshard_text MATCHES "\"([0-9]+\\.[0-9]+\\.[0-9]+)\"")
      set(DEEPSHARD_LIBTORCH_VERSION ${CMAKE_MATCH_1})
    endif()
  endif()
endforeach()

if(NOT TARGET deepshard_libtorch)
  add_library(deepshard_libtorch INTERFACE IMPORTED GLOBAL)
  target_include_directories(deepshard_libtorch SYSTEM INTERFACE
                             ${LIBTORCH_INCLUDE_DIR} ${LIBTORCH_INCLUDE_DIR}/torch/csrc/api/include)
  target_link_libraries(deepshard_libtorch INTERFACE ${LIBTORCH_CPU_LIBRARY} ${LIBTORCH_C10_LIBRARY})
endif()
