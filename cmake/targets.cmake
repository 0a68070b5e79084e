set(DEEPSHARD_HEADERS ${PROJECT_BINARY_DIR}/include)
# Programs include these, as <deepshard/name.h>.
set(DEEPSHARD_ENTRY_HEADERS engine/deepshard.h data/data.h models/language_model.h launcher/plugin.h)

# Headers are spelled <deepshard/folder/name.h>, so that none collides with a host program's.
function(deepshard_link_headers)
  file(MAKE_DIRECTORY ${DEEPSHARD_HEADERS}/deepshard)
  foreach(folder ${ARGN})
    file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${DEEPSHARD_HEADERS}/deepshard/${folder} SYMBOLIC)
  endforeach()
  foreach(header ${DEEPSHARD_ENTRY_HEADERS})
    get_filename_component(name ${header} NAME)
    file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${header} ${DEEPSHARD_HEADERS}/deepshard/${name} SYMBOLIC)
  endforeach()
endfunction()

# Each folder is compiled as one unit, because LibTorch's headers cost more than a file's own code.
# So names in a folder's unnamed namespaces must differ.
function(deepshard_add_folders target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" EXCEPT "")
  foreach(folder ${arg_UNPARSED_ARGUMENTS})
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${folder}/*.cpp)
    if(arg_EXCEPT)
      list(FILTER sources EXCLUDE REGEX "/(${arg_EXCEPT})\\.cpp$")
    endif()
    target_sources(${target} PRIVATE ${sources})
    string(REPLACE / _ group ${folder})
    set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
endfunction()

function(deepshard_own_target target)
  target_include_directories(${target} PUBLIC ${DEEPSHARD_HEADERS})
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wshadow -Wnon-virtual-dtor
                                           $<$<BOOL:${DEEPSHARD_WERROR}>:-Werror>)
  # In a folder's unit, GCC takes every source file for a header.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  # GCC 12 sees overlaps in std::string that are not there.
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    target_compile_options(${target} PRIVATE -Wno-restrict)
  endif()
  target_link_libraries(${target} PRIVATE deepshard_fmt nlohmann_json::nlohmann_json)
endfunction()

# Targets that use LibTorch share one precompiled header, and so must share their flags.
function(deepshard_torch_target target)
  deepshard_own_target(${target})
  target_link_libraries(${target} PUBLIC deepshard_libtorch
                                  PRIVATE OpenMP::OpenMP_CXX Threads::Threads)
  if(target STREQUAL deepshard_core)
    target_precompile_headers(deepshard_core PRIVATE <fmt/format.h> <nlohmann/json.hpp> <torch/nn/module.h>)
  else()
    target_precompile_headers(${target} REUSE_FROM deepshard_core)
  endif()
endfunction()

function(deepshard_add_kernel_object target name source)
  add_library(${name} OBJECT ${PROJECT_SOURCE_DIR}/kernels/cpu/${source})
  deepshard_own_target(${name})
  # Without contraction, every instruction set rounds alike.
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=off -fno-math-errno -fno-trapping-math
                                         -fopenmp-simd ${ARGN})
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

function(deepshard_add_cpu_kernels target)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set(sets Avx2 Avx512)
    set(Avx2_flags -mavx2)
    set(Avx512_flags -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mprefer-vector-width=512)
    foreach(set ${sets})
      deepshard_add_kernel_object(${target} deepshard_gemm_${set} gemm/gemm.cpp ${${set}_flags} -mfma)
      target_compile_definitions(deepshard_gemm_${set} PRIVATE DEEPSHARD_GEMM=kGemm${set})
      deepshard_add_kernel_object(${target} deepshard_rows_${set} rows/rows.cpp ${${set}_flags} -mfma)
      target_compile_definitions(deepshard_rows_${set} PRIVATE DEEPSHARD_ROWS=kRows${set})
    endforeach()
    deepshard_add_kernel_object(${target} deepshard_gemm_bf16 gemm/gemm.cpp ${Avx512_flags} -mavx512bf16)
    target_compile_definitions(deepshard_gemm_bf16 PRIVATE DEEPSHARD_GEMM=kGemmAvx512Bf16)
  endif()
  foreach(set Portable ${sets})
    deepshard_add_kernel_object(${target} deepshard_kernels_${set} kernels.cpp ${${set}_flags})
    target_compile_definitions(deepshard_kernels_${set} PRIVATE DEEPSHARD_KERNELS=k${set}
                                                                DEEPSHARD_KERNELS_NAME="${set}")
  endforeach()
endfunction()

function(deepshard_add_accelerator target)
  add_library(deepshard_backend OBJECT device/$<IF:$<BOOL:${DEEPSHARD_HAS_CUDA}>,cuda/backend,no_cuda>.cpp)
  deepshard_own_target(deepshard_backend)
  target_link_libraries(deepshard_backend PRIVATE deepshard_libtorch)
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:deepshard_backend>)
  if(NOT DEEPSHARD_HAS_CUDA)
    return()
  endif()
  target_link_libraries(deepshard_backend PRIVATE deepshard_libtorch_cuda)
  target_link_libraries(${target} PUBLIC deepshard_libtorch_cuda)

  add_library(deepshard_cuda_kernels OBJECT kernels/gpu/cuda_launch.cu)
  target_include_directories(deepshard_cuda_kernels PRIVATE ${DEEPSHARD_HEADERS})
  target_link_libraries(deepshard_cuda_kernels PRIVATE deepshard_libtorch)
  # Without contraction, a GPU rounds as the CPU does. CMake 3.22 cannot ask nvcc for C++20.
  target_compile_options(deepshard_cuda_kernels PRIVATE -std=c++20 --fmad=false
                                                        $<$<BOOL:${DEEPSHARD_WERROR}>:--Werror=all-warnings>)
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:deepshard_cuda_kernels>)
endfunction()
