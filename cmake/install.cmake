include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# The entry headers, and only what they include.
set(pending ${DEEPSHARD_ENTRY_HEADERS})
set(public)
while(pending)
  list(POP_FRONT pending header)
  if(header IN_LIST public OR NOT header MATCHES /)
    continue()
  endif()
  list(APPEND public ${header})
  get_filename_component(folder deepshard/${header} DIRECTORY)
  if(header IN_LIST DEEPSHARD_ENTRY_HEADERS)
    set(folder deepshard)
  endif()
  install(FILES ${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/${folder})
  file(STRINGS ${header} includes REGEX "^#include <deepshard/")
  list(TRANSFORM includes REPLACE "^#include <deepshard/([^>]+)>.*" "\\1")
  list(APPEND pending ${includes})
endwhile()

# They find each other wherever the folder is moved, and their dependencies where those were.
file(RELATIVE_PATH to_library ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(deepshard deepshard_command deepshard-config
                      PROPERTIES INSTALL_RPATH "$ORIGIN/${to_library};${CMAKE_BUILD_RPATH}"
                                 INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS deepshard deepshard_models EXPORT deepshard INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS deepshard_command deepshard-config)
install(FILES config_schemas/ds_config.schema.json DESTINATION ${CMAKE_INSTALL_DATADIR}/deepshard)
install(DIRECTORY prepare DESTINATION ${CMAKE_INSTALL_BINDIR}/../share/deepshard PATTERN __pycache__ EXCLUDE)
install(FILES README.md CHANGELOG.md LICENSE TYPE DOC)
install(DIRECTORY docs examples TYPE DOC USE_SOURCE_PERMISSIONS)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/deepshard)
get_filename_component(libtorch_folder ${LIBTORCH_INCLUDE_DIR} DIRECTORY)
install(EXPORT deepshard NAMESPACE deepshard:: FILE deepshard-targets.cmake DESTINATION ${package})
configure_package_config_file(cmake/deepshard-config.cmake.in deepshard-config.cmake INSTALL_DESTINATION ${package})
write_basic_package_version_file(deepshard-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/libtorch.cmake ${PROJECT_BINARY_DIR}/deepshard-config.cmake
              ${PROJECT_BINARY_DIR}/deepshard-config-version.cmake DESTINATION ${package})

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME deepshard-${PROJECT_VERSION}-libtorch-${DEEPSHARD_LIBTORCH_VERSION})
  include(CPack)
endif()
