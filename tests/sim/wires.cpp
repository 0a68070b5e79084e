#include <deepshard/tests/sim/wires.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>
#include <stdexcept>
#include <thread>
#include <utility>

namespace deepshard::testing::sim {
namespace {

/// In the abstract namespace, which leaves no file.
int with_address(int (*function)(int, const sockaddr*, socklen_t), int socket,
                 const std::string& name, int rank) {
  sockaddr_un address{AF_UNIX, {}};
  (name + "-" + std::to_string(rank)).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return function(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address);
}

int new_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

}  // namespace

Wires::Wires(const std::string& name, int rank, int size) : wires_(size) {
  const int listener = new_socket();
  if (listener < 0 || with_address(bind, listener, name, rank) != 0 || listen(listener, size) != 0)
    throw std::runtime_error("cannot listen at " + name);
  for (int peer = 0; peer < rank; ++peer) {
    const int own = wires_[peer].socket = new_socket();
    while (with_address(connect, own, name, peer) != 0)
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    send(own, &rank, sizeof rank, MSG_NOSIGNAL);
  }
  for (int left = size - 1 - rank; left > 0; --left) {
    const int accepted = accept(listener, nullptr, nullptr);
    int peer = 0;
    recv(accepted, &peer, sizeof peer, MSG_WAITALL);
    wires_[peer].socket = accepted;
  }
  ::close(listener);
}

Wires::~Wires() {
  for (const Wire& wire : wires_) {
    if (wire.socket >= 0) ::close(wire.socket);
  }
}

void Wires::post(int peer, const std::string& letter) {
  const size_t length = letter.size();
  Wire& wire = wires_[peer];
  wire.leaving.assign(reinterpret_cast<const char*>(&length), sizeof length).append(letter);
  wire.sent = 0;
  wire.coming.clear();
  wire.expects = true;
}

size_t Wires::Wire::missing() const {
  size_t length = 0;
  if (coming.size() >= sizeof length) std::memcpy(&length, coming.data(), sizeof length);
  return expects ? sizeof length + length - coming.size() : 0;
}

Wires::Progress Wires::advance() {
  static thread_local std::string buffer(1 << 18, '\0');
  while (true) {
    std::vector<pollfd> wanted;
    for (Wire& wire : wires_) {
      while (wire.sent < wire.leaving.size()) {
        const ssize_t count = send(wire.socket, &wire.leaving[wire.sent],
                                   wire.leaving.size() - wire.sent, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (count < 0 && errno != EAGAIN) return Progress::broken;
        if (count < 0) break;
        wire.sent += count;
      }
      while (wire.missing() > 0) {
        const ssize_t count =
            recv(wire.socket, buffer.data(), std::min(buffer.size(), wire.missing()), MSG_DONTWAIT);
        if (count == 0 || (count < 0 && errno != EAGAIN)) return Progress::broken;
        if (count < 0) break;
        wire.coming.append(buffer, 0, count);
      }
      if (wire.sent < wire.leaving.size()) wanted.push_back({wire.socket, POLLOUT, 0});
      if (wire.missing() > 0) wanted.push_back({wire.socket, POLLIN, 0});
    }
    if (wanted.empty()) return Progress::done;
    if (poll(wanted.data(), wanted.size(), 2) <= 0) return Progress::waiting;
  }
}

std::string Wires::take(int peer) {
  wires_[peer].expects = false;
  return std::exchange(wires_[peer].coming, {}).substr(sizeof(size_t));
}

}  // namespace deepshard::testing::sim
