#pragma once

#include <deepshard/tests/support/files.h>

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

struct Surroundings {
  std::string directory{};  ///< by default, this process's
  std::string terminal{};  ///< which becomes the program's own, in the place of the captured output
};

/// A program of this build, or one given by its full path, under mpiexec if `ranks` is above 1.
class RunningProgram {
 public:
  RunningProgram(const std::string& name, const std::vector<std::string>& arguments, int ranks = 1,
                 const Surroundings& surroundings = {});
  /// Ends it, if nobody has waited for it.
  ~RunningProgram();
  RunningProgram(const RunningProgram&) = delete;
  RunningProgram& operator=(const RunningProgram&) = delete;

  int id() const { return id_; }
  /// Returns false if it ends without having printed that.
  bool await_output(const std::string& part) const;
  /// The processes of the ranks that are running, by rank.
  std::vector<int> ranks() const;
  Outcome wait();

 private:
  Scratch scratch_;
  int count_;
  int id_ = 0;
};

inline Outcome run_program(const std::string& name, const std::vector<std::string>& arguments,
                           int ranks = 1) {
  return RunningProgram(name, arguments, ranks).wait();
}

}  // namespace deepshard::testing
