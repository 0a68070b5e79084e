enable_testing()
find_package(GTest REQUIRED)

# The tests and the examples share one precompiled header, and so their flags. The work is in the library and in
# LibTorch, so optimizing them would only slow the build.
function(deepshard_add_unoptimized name)
  add_library(${name} OBJECT ${ARGN})
  deepshard_own_target(${name})
  target_link_libraries(${name} PUBLIC deepshard_libtorch)
  target_compile_options(${name} PRIVATE -O0 ${OpenMP_CXX_FLAGS})
  if(name STREQUAL deepshard_torch_header)
    target_precompile_headers(${name} PRIVATE <fmt/format.h> <nlohmann/json.hpp> <torch/torch.h>)
  else()
    target_precompile_headers(${name} REUSE_FROM deepshard_torch_header)
  endif()
endfunction()
deepshard_add_unoptimized(deepshard_torch_header ${PROJECT_BINARY_DIR}/empty.cpp)

# These link only the shared library, as users' programs do.
function(deepshard_add_program name source)
  deepshard_add_unoptimized(${name}_object ${source})
  if(ARGN STREQUAL PLUGIN)
    add_library(${name} MODULE)
  else()
    add_executable(${name})
  endif()
  target_link_libraries(${name} PRIVATE ${name}_object deepshard deepshard_fmt)
endfunction()

deepshard_add_program(deepshard_example examples/regression.cpp)
deepshard_add_program(plain_loop examples/tutorial/plain_loop.cpp)
deepshard_add_program(engine_loop examples/tutorial/engine_loop.cpp)
deepshard_add_program(deepshard_embedding examples/embedding/main.cpp)
deepshard_add_program(deepshard_unet examples/unet/main.cpp)
deepshard_add_program(deepshard_unet_pipeline examples/unet/pipeline.cpp)
deepshard_add_program(deepshard_revnet examples/revnet/main.cpp)
deepshard_add_program(deepshard_seq2seq examples/seq2seq/main.cpp)
deepshard_add_program(spirals examples/plugin/spirals.cpp PLUGIN)
deepshard_add_program(deepshard_logits tests/pretrained/logits.cpp)
deepshard_add_program(deepshard_continue_run tests/python/continue_run.cpp)
deepshard_add_program(deepshard_bench_reversible benchmarks/reversible.cpp)
deepshard_add_program(bench_workloads benchmarks/workloads.cpp PLUGIN)
if(MPI_CXX_FOUND)
  deepshard_add_program(deepshard_simulation examples/simulation.cpp)
  target_link_libraries(deepshard_simulation_object PUBLIC MPI::MPI_CXX)
endif()

# These reach inside.
foreach(name endurance kernels)
  add_executable(deepshard_bench_${name} benchmarks/${name}.cpp)
  deepshard_own_target(deepshard_bench_${name})
  target_link_libraries(deepshard_bench_${name} PRIVATE deepshard_families)
endforeach()

# Every operator of a simulated test passes through the device, so it is optimized.
add_library(deepshard_sim OBJECT)
deepshard_add_folders(deepshard_sim tests/sim)
deepshard_own_target(deepshard_sim)
target_link_libraries(deepshard_sim PRIVATE deepshard_libtorch)
target_compile_options(deepshard_sim PRIVATE -ffp-contract=off)

deepshard_add_unoptimized(deepshard_test_suites)
list(TRANSFORM DEEPSHARD_FOLDERS PREPEND tests/ OUTPUT_VARIABLE test_folders)
deepshard_add_folders(deepshard_test_suites ${test_folders} tests/support)
target_link_libraries(deepshard_test_suites PUBLIC GTest::gtest)
add_executable(deepshard_tests $<TARGET_OBJECTS:deepshard_sim>)
target_link_libraries(deepshard_tests PRIVATE deepshard_test_suites deepshard_launcher deepshard_fmt OpenMP::OpenMP_CXX)
target_compile_definitions(
  deepshard_test_suites
  PRIVATE DEEPSHARD_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
          DEEPSHARD_PROGRAM_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}"
          DEEPSHARD_MPIEXEC="$<$<BOOL:${MPI_CXX_FOUND}>:${MPIEXEC_EXECUTABLE}>")
add_dependencies(deepshard_tests deepshard_command)
if(MPI_CXX_FOUND)
  target_link_libraries(deepshard_test_suites PUBLIC MPI::MPI_CXX)
  target_compile_definitions(deepshard_test_suites PRIVATE DEEPSHARD_HAS_MPI)
  add_library(finalize_probe MODULE tests/finalize_probe.cpp)
  target_link_libraries(finalize_probe PRIVATE MPI::MPI_CXX)
  add_dependencies(deepshard_tests finalize_probe)
endif()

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
  set(environment DEEPSHARD_CACHE=${PROJECT_BINARY_DIR}/test-cache OMPI_MCA_pml=ob1 "OMPI_MCA_btl=^tcp,openib,uct,ofi"
                  OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
                  OMPI_MCA_hwloc_base_binding_policy=none PRTE_MCA_hwloc_default_binding_policy=none)
  # Threads that spin while they wait would slow the tests that run beside them.
  list(APPEND environment OMP_WAIT_POLICY=PASSIVE)
  set_tests_properties(${name} PROPERTIES PROCESSORS ${ranks} SKIP_RETURN_CODE 77 ENVIRONMENT "${environment}")
endfunction()

# Every Ranks* test runs on 1, 2, 3 and 4 ranks, and once each over MPI, shared memory and the simulated device.
deepshard_add_test(one_process 1 -Command*:Sim*:Accelerator*:Download*)
deepshard_add_test(simulated_on_2 2 Ranks* --device=sim)
deepshard_add_test(mpi_on_3 3 Ranks* --transport=mpi)
deepshard_add_test(shared_memory_on_4 4 Ranks* --transport=shared_memory)
deepshard_add_test(deterministic_on_2 2 Ranks* --device=sim --deterministic)
deepshard_add_test(simulated 1 Sim*:Accelerator*:Checkpoint*:RanksOffload* --device=sim)

# The other pairs of ranks and back end run the suites that depend on them most. `ctest -C full` runs all suites there.
set(pipeline RanksPipeline.BoundariesCarry*:RanksPipeline.AnyNumberOfMicro*:RanksPipeline.RecomputationAdds*)
set(collectives RanksGroup*:RanksMesh*:RanksNccl*:RanksClipping*:${pipeline}-*.CarriesMoreThanTwoToThe*)
foreach(layout shared_memory_on_2 shared_memory_on_3 mpi_on_2 mpi_on_4 simulated_on_1 simulated_on_3 simulated_on_4)
  string(REGEX MATCH "(.+)_on_(.)" unused ${layout})
  set(ranks ${CMAKE_MATCH_2})
  string(REPLACE transport=simulated device=sim option --transport=${CMAKE_MATCH_1})
  deepshard_add_test(collectives_${layout} ${ranks} ${collectives} ${option})
  deepshard_add_test(${layout} ${ranks} Ranks* ${option} CONFIGURATIONS full)
endforeach()

# Hybrid sharding needs 4 ranks, and small messages take Bruck's algorithm from 5 on.
deepshard_add_test(hybrid_simulated_on_4 4 RanksHybrid*:RanksCallLog* --device=sim)
deepshard_add_test(hybrid_hosts_on_4 4 RanksHybrid* --hosts=0,0,1,1)
deepshard_add_test(mpi_on_5 5 RanksGroup*:RanksFailure* --transport=mpi)
deepshard_add_test(deterministic_on_3 3 RanksGroup*:RanksClipping* --device=sim --deterministic)

# These are too slow or too large for more ranks.
deepshard_add_test(large_on_2 2 *.CarriesMoreThanTwoToThe*:RanksHeadLoss*:RanksBudget.Composes* --transport=shared_memory)

set(core RanksGroup*:RanksClipping*:RanksShardEdges*)
deepshard_add_test(hosts_on_3 3 ${core}:RanksFailure*:RanksLocalRank*:${pipeline} --hosts=0,1,0)
deepshard_add_test(hosts_on_6 6 RanksGroup* --hosts=0,1,1,2,1,0)
deepshard_add_test(shared_memory_on_16 16 RanksClipping.CoversTheWholeModelOnce:RanksParity.ParametersThat*)
deepshard_add_test(reference_hosts_on_3 3 RanksReference* --hosts=0,1,0 CONFIGURATIONS full)
deepshard_add_test(reference_sharing_on_2 2 RanksReference* --device=sim --shared-gpu CONFIGURATIONS full)

# The application starts MPI, and lends the tests half its ranks.
set(embedded RanksEmbedded*:RanksAwkward.TwoEngines*:RanksPipeline.BoundariesCarry*:RanksPipelineFaults.AFault*)
deepshard_add_test(embedded_on_4 4 ${embedded} --host-mpi=single --transport=mpi)
deepshard_add_test(embedded_simulated_on_4 4 ${embedded} --host-mpi=funneled --transport=mpi --device=sim)
deepshard_add_test(embedded_serialized_on_4 4 ${embedded} --host-mpi=serialized)

set(nccl RanksGroup*:RanksClipping*:RanksDataParallel.AContrastive*)
deepshard_add_test(simulated_sharing_on_2 2 ${core}:RanksAsyncStep*:RanksCommand*:${pipeline} --device=sim --shared-gpu)
deepshard_add_test(simulated_nccl_sharing_on_2 2 ${nccl} --device=sim --shared-gpu --nccl-on-any-gpus)

deepshard_add_test(command_train 1 CommandTrain*)
deepshard_add_test(command_fine_tuning 1 CommandFineTuning*)
deepshard_add_test(command_examples 1 CommandExample*:CommandTutorial*:CommandTwoHosts*)
deepshard_add_test(command_others 1 Command*-CommandTrain*:CommandFineTuning*:CommandExample*:CommandTutorial*:CommandTwoHosts*:CommandCrash*)
# These check that nothing is left in /dev/shm, which all tests share.
deepshard_add_test(command_crash 1 CommandCrash*)
set_tests_properties(command_crash PROPERTIES RUN_SERIAL ON)

set(python [[exec "${DEEPSHARD_PYTHON:-$0/share/deepshard/python/bin/python}" -B -m unittest discover -s "$1/tests/prepare"]])
add_test(NAME prepare COMMAND sh -c ${python} ${PROJECT_BINARY_DIR} ${PROJECT_SOURCE_DIR})
set_tests_properties(prepare PROPERTIES ENVIRONMENT "PYTHONPATH=${PROJECT_SOURCE_DIR}/prepare;TRANSFORMERS_VERBOSITY=error")

# scripts/gpu_check.sh runs these, the most telling first.
if(DEEPSHARD_HAS_CUDA)
  # The other suites rely on the simulated device's counters, or on the CPU's exact results.
  set(training RanksShardEdges*:RanksReference*:RanksParity*:RanksParameterGroups*:RanksAsyncStep*:RanksCommand*)
  set(features RanksOffload.Holds*:${pipeline}:RanksPipelineModels*:RanksFp8.NeitherTheStage*:RanksFp8.An*:RanksFp8.AResume*
               RanksReversible.Verify*:RanksMixedTypes*:RanksBuffers*:RanksFrozenParams*:RanksLeafModule*:RanksLlama.OnAGpu*
               RanksFamilies.Train*:RanksLora*:RanksRecurrentBlocks*:RanksOverlappedUpdate*:RanksDeferredValues*
               RanksLayouts*:RanksMixture*:RanksSequence*:RanksMuon*)
  list(JOIN features : features)
  deepshard_add_test(cuda_kernels 1 Accelerator*:RanksReference* --device=cuda)
  deepshard_add_test(cuda_nccl_on_2 2 ${nccl} --device=cuda --nccl-on-any-gpus)
  deepshard_add_test(cuda_nccl_deterministic_on_2 2 ${nccl} --device=cuda --nccl-on-any-gpus --deterministic)
  deepshard_add_test(cuda_training 1 ${training} --device=cuda)
  deepshard_add_test(cuda_features 1 Checkpoint*:${features}-CheckpointArena* --device=cuda)
  deepshard_add_test(cuda_training_on_2 2 ${training} --device=cuda --nccl-on-any-gpus)
  deepshard_add_test(cuda_features_on_2 2 ${features}:RanksDataParallel* --device=cuda --nccl-on-any-gpus)
  deepshard_add_test(cuda_nccl_on_4 4 ${nccl}:RanksHybrid* --device=cuda --nccl-on-any-gpus)
  deepshard_add_test(cuda_pinned_on_2 2 ${core}:RanksReference* --device=cuda --transport=mpi)
endif()
