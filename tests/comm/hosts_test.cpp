#include <deepshard/comm/bootstrap/channel.h>
#include <deepshard/comm/bootstrap/launch.h>
#include <deepshard/comm/transport/hosts.h>
#include <gtest/gtest.h>

#include <random>

namespace deepshard::comm {
namespace {

TEST(Hosts, EachHostHasOneAgentForEachRankAndSharesThemEvenly) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<int64_t> names(1 + random() % 20);
    const auto kinds = 1 + random() % 6;
    for (int64_t& name : names) name = static_cast<int64_t>(random() % kinds) * 7 - 3;
    const Hosts hosts(names);
    for (int host = 0; host < hosts.count(); ++host) {
      std::vector<int> served(names.size());
      const size_t most = hosts.clients(hosts.members(host).front()).size();
      for (const int member : hosts.members(host)) {
        ASSERT_EQ(names[member], names[hosts.members(host).front()]);
        const std::vector<int> clients = hosts.clients(member);
        ASSERT_EQ(clients.front(), member);
        ASSERT_TRUE(clients.size() == most || clients.size() + 1 == most);
        for (const int client : clients) {
          ASSERT_EQ(hosts.agent(host, client), member);
          ++served[client];
        }
      }
      ASSERT_EQ(served, std::vector(names.size(), 1));
    }
  }
}

TEST(Hosts, TheLocalRankIsMpirunsBeforeSlurms) {
  ASSERT_EQ(local_rank(), std::nullopt);
  setenv("SLURM_LOCALID", "3", 1);
  EXPECT_EQ(local_rank(), 3);
  setenv("OMPI_COMM_WORLD_LOCAL_RANK", "5", 1);
  EXPECT_EQ(local_rank(), 5);
  for (const char* name : {"SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"}) unsetenv(name);
}

}  // namespace
}  // namespace deepshard::comm
