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

add_library(deepshard_sim_grid OBJECT tests/sim/grid.cpp)
deepshard_own_target(deepshard_sim_grid)
target_link_libraries(deepshard_sim_grid PRIVATE deepshard_libtorch)
target_compile_options(deepshard_sim_grid PRIVATE -ffp-contract=off)

add_executable(deepshard_tests $<TARGET_OBJECTS:deepshard_sim_grid>)
list(TRANSFORM DEEPSHARD_FOLDERS PREPEND tests/ OUTPUT_VARIABLE test_folders)
deepshard_add_folders(deepshard_tests ${test_folders} tests/sim tests/support EXCEPT sim/grid)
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

# Suites named Ranks* hold for any number of ranks. Those named Command* start programs. Those named
# Accelerator* need a GPU or the simulated device, and Sim* the latter.
function(deepshard_add_test name ranks filter)
  if(ranks GREATER 1 AND NOT MPI_CXX_FOUND)
    return()
  elseif(ranks GREATER 1)
    set(launcher ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks})
  endif()
  add_test(NAME ${name} COMMAND ${launcher} $<TARGET_FILE:deepshard_tests> --gtest_filter=${filter}
                                --gtest_brief=1 ${ARGN})
  set(environment OMPI_MCA_pml=ob1 "OMPI_MCA_btl=^tcp,openib,uct,ofi"
                  OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
                  OMPI_MCA_hwloc_base_binding_policy=none PRTE_MCA_hwloc_default_binding_policy=none)
  set_tests_properties(${name} PROPERTIES TIMEOUT 1800 SKIP_RETURN_CODE 77 ENVIRONMENT "${environment}")
endfunction()

deepshard_add_test(one_process 1 -Command*:Sim*:Accelerator*)
deepshard_add_test(command 1 Command*)
foreach(ranks 2 3 4)
  deepshard_add_test(shared_memory_on_${ranks} ${ranks} Ranks* --transport=shared_memory)
  deepshard_add_test(mpi_on_${ranks} ${ranks} Ranks* --transport=mpi)
endforeach()

set(core RanksGroup*:RanksClipping*:RanksShardEdges*:RanksReference*)
deepshard_add_test(hosts_on_3 3 ${core}:RanksFailure* --hosts=0,1,0)
deepshard_add_test(hosts_on_6 6 RanksGroup* --hosts=0,1,1,2,1,0)
deepshard_add_test(shared_memory_on_16 16 RanksClipping.CoversTheWholeModelOnce:RanksParity.WeightsThat*)

deepshard_add_test(simulated 1 Sim*:Accelerator*:Checkpoint*:Ranks* --device=sim)
deepshard_add_test(simulated_on_2 2 Ranks* --device=sim)
deepshard_add_test(simulated_on_4 4 Ranks* --device=sim)
deepshard_add_test(simulated_sharing_on_2 2 ${core}:RanksRunAhead*:RanksCommand* --device=sim --shared-card)

if(DEEPSHARD_HAS_CUDA)
  # The other suites count on the simulated device's books, or on the CPU's very bits.
  set(parity ${core}:RanksParity*:RanksParameterGroups*:RanksRunAhead*:RanksCommand*:RanksOffload.Holds*)
  deepshard_add_test(cuda 1 Accelerator*:Checkpoint*:${parity}-CheckpointArena* --device=cuda)
  deepshard_add_test(cuda_on_2 2 ${parity} --device=cuda)
  deepshard_add_test(cuda_on_4 4 ${core} --device=cuda)
endif()
