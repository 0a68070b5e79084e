# Sets DEEPSHARD_HAS_CUDA, and if so defines deepshard_libtorch_cuda. It needs a LibTorch that was
# built with CUDA, a CUDA compiler, and NCCL.
set(DEEPSHARD_HAS_CUDA OFF)
if(NOT DEEPSHARD_CUDA)
  return()
endif()

macro(deepshard_go_without_cuda reason)
  if(NOT DEEPSHARD_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "DEEPSHARD_CUDA is ${DEEPSHARD_CUDA}, but ${reason}.")
  endif()
  message(STATUS "deepshard is built for the CPU only, because ${reason}")
  return()
endmacro()

get_filename_component(torch_libraries ${LIBTORCH_CPU_LIBRARY} DIRECTORY)
find_library(LIBTORCH_CUDA_LIBRARY torch_cuda PATHS ${torch_libraries} NO_DEFAULT_PATH)
find_library(LIBTORCH_C10_CUDA_LIBRARY c10_cuda PATHS ${torch_libraries} NO_DEFAULT_PATH)
if(NOT LIBTORCH_CUDA_LIBRARY OR NOT LIBTORCH_C10_CUDA_LIBRARY)
  deepshard_go_without_cuda("the LibTorch in ${torch_libraries} has no CUDA libraries")
endif()

# A wheel's own NVIDIA libraries come first, so that the process loads only one of each.
get_filename_component(wheels ${torch_libraries}/../../nvidia ABSOLUTE)
find_path(NCCL_INCLUDE_DIR nccl.h PATHS ${wheels}/nccl/include NO_DEFAULT_PATH)
find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 PATHS ${wheels}/nccl/lib NO_DEFAULT_PATH)
file(GLOB runtime ${wheels}/*/lib/libcudart.so.*)
# NVRTC opens this by name, and finds it only if it is loaded already. cuDNN's attention needs it.
file(GLOB builtins ${wheels}/*/lib/libnvrtc-builtins.so.*)

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE)  # or a later run would not look again
  deepshard_go_without_cuda("there is no nvcc; put it on PATH, or set CUDACXX")
endif()
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 100)  # later GPUs compile the PTX of the last
endif()
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)

find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
find_library(NCCL_LIBRARY nccl HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
if(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
  deepshard_go_without_cuda("NCCL was not found; add its folder to CMAKE_PREFIX_PATH")
endif()
if(NOT runtime)
  find_package(CUDAToolkit REQUIRED)
  set(runtime CUDA::cudart)
endif()

add_library(deepshard_libtorch_cuda INTERFACE)
target_include_directories(deepshard_libtorch_cuda SYSTEM INTERFACE ${NCCL_INCLUDE_DIR}
                                                                    ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
# Nothing names a symbol of torch_cuda: it registers its operators when it is loaded.
target_link_libraries(deepshard_libtorch_cuda
                      INTERFACE -Wl,--push-state,--no-as-needed ${LIBTORCH_CUDA_LIBRARY} ${builtins} -Wl,--pop-state
                                ${LIBTORCH_C10_CUDA_LIBRARY} ${NCCL_LIBRARY} ${runtime})
set(DEEPSHARD_HAS_CUDA ON)
message(STATUS "deepshard is built with CUDA ${CMAKE_CUDA_COMPILER_VERSION}, for ${CMAKE_CUDA_ARCHITECTURES}")
