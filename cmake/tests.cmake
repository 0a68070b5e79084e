enable_testing()
find_package(GTest REQUIRED)

add_executable(deepshard_example examples/regression.cpp)
deepshard_own_target(deepshard_example)
target_link_libraries(deepshard_example PRIVATE deepshard)

foreach(example unet seq2seq)
  add_executable(deepshard_${example} examples/${example}/main.cpp)
  deepshard_own_target(deepshard_${example})
  target_link_libraries(deepshard_${example} PRIVATE deepshard)
endforeach()

add_executable(deepshard_endurance benchmarks/endurance.cpp)
deepshard_own_target(deepshard_endurance)
target_link_libraries(deepshard_endurance PRIVATE deepshard_models)

add_executable(deepshard_tests)
list(TRANSFORM DEEPSHARD_FOLDERS PREPEND tests/ OUTPUT_VARIABLE test_folders)
deepshard_add_folders(deepshard_tests ${test_folders} tests/sim tests/support)
deepshard_own_target(deepshard_tests)
target_link_libraries(deepshard_tests PRIVATE deepshard_launcher GTest::gtest OpenMP::OpenMP_CXX)
# The work is in the library and in LibTorch, so optimizing the tests would only slow the build.
target_compile_options(deepshard_tests PRIVATE -O0)
target_precompile_headers(deepshard_tests PRIVATE <fmt/format.h> <gtest/gtest.h> <nlohmann/json.hpp>
                                                  <torch/nn/module.h>)
target_compile_definitions(
  deepshard_tests
  PRIVATE DEEPSHARD_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
          DEEPSHARD_PROGRAM_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}"
          DEEPSHARD_MPIEXEC="$<$<BOOL:${MPI_CXX_FOUND}>:${MPIEXEC_EXECUTABLE}>")
add_dependencies(deepshard_tests deepshard_command deepshard_example deepshard_unet deepshard_seq2seq)

# Suites named Ranks* hold for any number of ranks. Those named Command* start programs, and
# those named Sim* need the simulated device.
function(deepshard_add_test name)
  add_test(NAME ${name} COMMAND ${ARGN} --gtest_brief=1)
  set(environment OMPI_MCA_pml=ob1 "OMPI_MCA_btl=^tcp,openib,uct,ofi"
                  OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
                  OMPI_MCA_hwloc_base_binding_policy=none PRTE_MCA_hwloc_default_binding_policy=none)
  set_tests_properties(${name} PROPERTIES TIMEOUT 1800 ENVIRONMENT "${environment}")
endfunction()

deepshard_add_test(one_process deepshard_tests --gtest_filter=-Command*:Sim*)
deepshard_add_test(command deepshard_tests --gtest_filter=Command*)
set(on_device Ranks*-RanksGroup*)  # whose tensors are all on the CPU
deepshard_add_test(simulated deepshard_tests --device=sim --gtest_filter=Sim*:Checkpoint*:${on_device})
if(MPI_CXX_FOUND)
  foreach(ranks 2 4)
    deepshard_add_test(simulated_on_${ranks} ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks}
                       $<TARGET_FILE:deepshard_tests> --device=sim --gtest_filter=${on_device})
  endforeach()
  foreach(transport shared_memory mpi)
    foreach(ranks 2 3 4)
      deepshard_add_test(${transport}_on_${ranks} ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks}
                         $<TARGET_FILE:deepshard_tests> --transport=${transport} --gtest_filter=Ranks*)
    endforeach()
  endforeach()
endif()
