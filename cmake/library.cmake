# libdeepshard.so: the one library that programs and plug-ins link.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/empty.cpp CONTENT "")
add_library(deepshard SHARED ${PROJECT_BINARY_DIR}/empty.cpp)
set(whole deepshard_launcher deepshard_families deepshard_core deepshard_config)
list(TRANSFORM whole REPLACE ".+" "$<TARGET_FILE:\\0>")
# The map also hides what the standard library's and LibTorch's templates would export.
target_link_options(deepshard PRIVATE LINKER:--whole-archive ${whole} LINKER:--no-whole-archive LINKER:--no-undefined
                                      LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map)
target_link_libraries(deepshard PUBLIC deepshard_libtorch PRIVATE deepshard_launcher)
target_include_directories(deepshard PUBLIC $<BUILD_INTERFACE:${DEEPSHARD_HEADERS}>)
target_compile_features(deepshard PUBLIC cxx_std_20)
set_target_properties(deepshard PROPERTIES VERSION ${PROJECT_VERSION}
                                           SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
add_library(deepshard::deepshard ALIAS deepshard)

add_library(deepshard_models INTERFACE)
target_link_libraries(deepshard_models INTERFACE deepshard)
set_target_properties(deepshard_models PROPERTIES EXPORT_NAME models)
add_library(deepshard::models ALIAS deepshard_models)
