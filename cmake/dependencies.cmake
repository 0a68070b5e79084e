macro(deepshard_find_headers)
  find_package(nlohmann_json 3.11 QUIET PATHS ${ARGN})
  find_package(CLI11 2.1 QUIET PATHS ${ARGN})
  # RapidJSON is there for its Unicode encodings.
  find_path(RAPIDJSON_INCLUDE_DIR rapidjson/encodedstream.h PATHS ${ARGN} PATH_SUFFIXES include)
  find_path(PCRE2_INCLUDE_DIR pcre2.h PATHS ${ARGN} PATH_SUFFIXES include)
  set(has_headers OFF)
  if(nlohmann_json_FOUND AND CLI11_FOUND AND RAPIDJSON_INCLUDE_DIR AND (PCRE2_INCLUDE_DIR OR DEEPSHARD_CONFIG_ONLY))
    set(has_headers ON)
  endif()
endmacro()

deepshard_find_headers()
if(SKBUILD AND NOT has_headers)
  execute_process(COMMAND bash ${PROJECT_SOURCE_DIR}/scripts/fetch_headers.sh OUTPUT_VARIABLE fetched
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
  deepshard_find_headers(${fetched})
endif()
if(NOT has_headers)
  message(FATAL_ERROR "deepshard needs nlohmann_json 3.11, CLI11 2.1, RapidJSON and PCRE2. Install them with one of:\n"
                      "  apt-get install nlohmann-json3-dev libcli11-dev rapidjson-dev libpcre2-dev\n"
                      "  conda install -c conda-forge nlohmann_json cli11 rapidjson pcre2")
endif()

add_library(deepshard_fmt INTERFACE)
if(DEEPSHARD_CONFIG_ONLY)
  find_package(fmt 9 REQUIRED)
  target_link_libraries(deepshard_fmt INTERFACE fmt::fmt)
  return()
endif()

find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

# A system has the library even without its headers, since grep needs it.
find_library(PCRE2_LIBRARY NAMES pcre2-8 libpcre2-8.so.0 REQUIRED)

include(${CMAKE_CURRENT_LIST_DIR}/libtorch.cmake)
if(NOT TARGET deepshard_libtorch)
  message(FATAL_ERROR "LibTorch was not found. Add its folder to CMAKE_PREFIX_PATH, or use ./run build.")
endif()

# LibTorch's headers may come with a copy of fmt, and one program must not mix two versions.
find_library(FMT_BESIDE_LIBTORCH fmt PATHS ${LIBTORCH_INCLUDE_DIR}/../lib NO_DEFAULT_PATH)
if(EXISTS ${LIBTORCH_INCLUDE_DIR}/fmt/format.h AND NOT FMT_BESIDE_LIBTORCH)
  target_include_directories(deepshard_fmt SYSTEM INTERFACE ${LIBTORCH_INCLUDE_DIR})
  target_compile_definitions(deepshard_fmt INTERFACE FMT_HEADER_ONLY)
else()
  find_package(fmt 9 REQUIRED)
  target_link_libraries(deepshard_fmt INTERFACE fmt::fmt)
endif()

if(DEEPSHARD_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI COMPONENTS CXX)
else()
  set(MPI_CXX_FOUND OFF)
endif()
