#include <ATen/Context.h>
#include <ATen/ops/stack.h>
#include <deepshard/precision/casts.h>
#include <deepshard/tests/support/twins.h>

namespace deepshard::testing {
namespace {

std::shared_ptr<Net> seeded(const NetMaker& make, uint64_t seed, at::Device where) {
  at::manual_seed(seed);
  auto net = make();
  net->to(where);
  return net;
}

std::vector<at::Tensor> copies(const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> result;
  result.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) result.push_back(tensor.detach().clone());
  return result;
}

}  // namespace

Twins::Twins(const NetMaker& make, const Settings& settings, const Options& options)
    : net(seeded(make, world().rank(), test_device())),
      twin(seeded(make, 0, at::kCPU)),
      engine(net, config_with(settings), options),
      plain(twin, engine.config()),
      start_(copies(twin->parameters())) {}

double Twins::backward(const std::vector<int64_t>& sizes, bool counted) {
  double sum = 0;
  for (int rank = 0; rank < world().size(); ++rank) {
    const at::Tensor x = samples(sizes[rank], ++batches_);
    const bool mine = rank == world().rank();
    if (mine) {
      engine.backward(engine.forward(&Net::loss, net, x),
                      {counted ? std::optional(sizes[rank]) : std::nullopt});
    }
    if (sizes[rank] == 0) continue;
    const at::Tensor loss = twin_loss(rank, x) * (counted ? sizes[rank] : 1);
    plain.backward(loss);
    sum += loss.item<double>();
  }
  use_buffers_of(world().rank());
  return sum;
}

void Twins::forward(const at::Tensor& x) {
  engine.forward(&Net::loss, net, x);
  for (int rank = 0; rank < world().size(); ++rank) twin_loss(rank, x);
  use_buffers_of(world().rank());
}

at::Tensor Twins::twin_loss(int rank, const at::Tensor& x) {
  use_buffers_of(rank);
  at::Tensor loss =
      twin->loss(x.to(precision::model_type(engine.config().precision).value_or(at::kFloat)));
  buffers_[rank] = copies(twin->buffers());
  return loss;
}

void Twins::use_buffers_of(int rank) {
  if (buffers_.empty()) buffers_.assign(world().size(), copies(twin->buffers()));
  for (size_t i = 0; i < buffers_[rank].size(); ++i) twin->buffers()[i].copy_(buffers_[rank][i]);
}

void Twins::expect_update(const StepResult& update, double loss_sum, double divisor) {
  const double norm = plain.update(divisor);
  const auto by_rank = std::exchange(buffers_, {});
  for (size_t i = 0; !by_rank.empty() && i < by_rank[0].size(); ++i) {
    std::vector<at::Tensor> all;
    all.reserve(by_rank.size());
    for (const auto& buffers : by_rank) all.push_back(buffers[i]);
    twin->buffers()[i].copy_(all[0].is_floating_point() ? at::stack(all).mean(0) : all[0]);
  }
  const double tolerance = precision::model_type(engine.config().precision) ? 3e-2 : 1e-4;
  if (!update) FAIL() << "the engine took no step";
  EXPECT_FALSE(update->skipped);
  EXPECT_NEAR(update->loss, loss_sum / divisor, tolerance * std::abs(loss_sum) / divisor);
  EXPECT_NEAR(update->grad_norm, norm, tolerance * norm);

  // Changes are compared, because they are far smaller than the parameters.
  const auto ours = net->named_parameters();
  std::vector<at::Tensor> values;
  engine.with_whole_weights([&] { values = copies(ours.values()); });
  const auto theirs = twin->parameters();
  for (size_t i = 0; i < theirs.size(); ++i) {
    SCOPED_TRACE(ours[i].key());
    const at::Tensor& weight = values[i];
    const at::Tensor start = start_[i].to(at::kDouble);
    EXPECT_EQ(weight.dtype(), theirs[i].dtype());
    EXPECT_TRUE(close(weight.cpu() - start, theirs[i] - start, 3 * tolerance));
    // On the CPU, or the tests that break NCCL would take world() down with it.
    const at::Tensor first = weight.detach().cpu().clone(at::MemoryFormat::Contiguous);
    world().broadcast(first, 0);
    EXPECT_TRUE(identical(weight, first));
  }
  for (const auto& buffer : net->named_buffers()) {
    EXPECT_TRUE(close(buffer.value(), twin->named_buffers()[buffer.key()], tolerance))
        << buffer.key();
  }
}

void Twins::train(int updates) {
  const BatchSizes batch = engine.config().batch;
  for (int i = 0; i < updates; ++i) {
    double sum = 0;
    StepResult update;
    for (int64_t micro = 0; micro < batch.accumulation; ++micro) {
      EXPECT_FALSE(update);
      sum += backward(std::vector(world().size(), batch.micro));
      update = engine.step();
    }
    expect_update(update, sum, static_cast<double>(batch.accumulation * world().size()));
  }
}

}  // namespace deepshard::testing
