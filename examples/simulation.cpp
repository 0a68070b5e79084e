// An MPI application that trains on half of its ranks. Each of the others simulates heated rods,
// and sends the results to a partner rank, which trains a surrogate model on them:
//   mpirun -np 4 deepshard_simulation
#include <deepshard/deepshard.h>
#include <mpi.h>
#include <torch/nn/modules/linear.h>

#include <iostream>

namespace {

constexpr int kCells = 16;
constexpr int kRods = 32;
constexpr int kRounds = 300;
constexpr int kValues = 2 * kRods * kCells;

/// Returns the temperatures of some rods, before and after the simulation.
void simulate(int partner) {
  torch::manual_seed(partner);
  for (int round = 0; round < kRounds; ++round) {
    const torch::Tensor before = torch::randn({kRods, kCells});
    torch::Tensor after = before;
    for (int tick = 0; tick < 10; ++tick)
      after = after + 0.2 * (after.roll(1, 1) + after.roll(-1, 1) - 2 * after);
    const torch::Tensor both = torch::stack({before, after});
    MPI_Send(both.data_ptr(), kValues, MPI_FLOAT, partner, 0, MPI_COMM_WORLD);
  }
}

/// Returns the last loss.
double train(MPI_Comm trainers, int partner) {
  auto config = deepshard::ConfigSource::from_text(R"({
    "optimizer": {"type": "Adam", "params": {"lr": 0.01}}, "zero_optimization": {"stage": 2}})");
  config.set("train_micro_batch_size_per_gpu=" + std::to_string(kRods));
  torch::nn::Linear surrogate(kCells, kCells);
  deepshard::Engine engine(
      surrogate, config,
      {.world = deepshard::Group::world(MPI_Comm_c2f(trainers)), .log = deepshard::log_to_stderr});
  const auto loss_of = [&](const torch::Tensor& both) {
    return torch::mse_loss(surrogate(both[0]), both[1]);
  };
  const torch::Tensor both = torch::empty({2, kRods, kCells});
  deepshard::StepResult update;
  for (int round = 0; round < kRounds; ++round) {
    MPI_Recv(both.data_ptr(), kValues, MPI_FLOAT, partner, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    engine.backward(engine.forward(loss_of, both));
    update = engine.step();
  }
  return update->loss;
}

void run() {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (size % 2 != 0) throw std::runtime_error("start an even number of ranks");
  const bool trains = rank % 2 == 1;
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, trains ? 1 : 0, rank, &half);
  double loss = 0;
  if (trains) {
    loss = train(half, rank - 1);
  } else {
    simulate(rank + 1);
  }
  MPI_Comm_free(&half);
  MPI_Bcast(&loss, 1, MPI_DOUBLE, 1, MPI_COMM_WORLD);  // MPI is still usable by the application
  if (rank == 0)
    std::cout << std::fixed << size / 2 << " of " << size << " ranks trained to a loss of " << loss
              << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  try {
    run();
  } catch (const std::exception& fault) {
    std::cerr << fault.what() << '\n';
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
