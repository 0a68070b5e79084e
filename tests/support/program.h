#pragma once

#include <string>
#include <vector>

namespace deepshard::testing {

struct Outcome {
  int status;
  std::string out;
  std::string error;
};

/// Whether this build can start more than one rank.
bool has_mpi();

/// Runs a program of this build, under mpiexec if `ranks` is above 1.
Outcome run_program(const std::string& name, const std::vector<std::string>& arguments,
                    int ranks = 1);

}  // namespace deepshard::testing
