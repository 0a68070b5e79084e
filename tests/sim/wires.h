#pragma once

#include <string>
#include <vector>

namespace deepshard::testing::sim {

/// A socket between each two processes of a clique, so that the stand-in for NCCL shares no code
/// with the transports that it is compared with.
class Wires {
 public:
  /// Waits for the others, who give the same name.
  Wires(const std::string& name, int rank, int size);
  ~Wires();
  Wires(const Wires&) = delete;
  Wires& operator=(const Wires&) = delete;

  /// Sends `letter`, and expects one from that peer.
  void post(int peer, const std::string& letter);

  enum class Progress { done, waiting, broken };
  /// Moves bytes for as long as that is possible.
  Progress advance();
  std::string take(int peer);

 private:
  struct Wire {
    int socket = -1;
    std::string leaving;
    size_t sent = 0;
    std::string coming;
    bool expects = false;

    size_t missing() const;
  };

  std::vector<Wire> wires_;
};

}  // namespace deepshard::testing::sim
