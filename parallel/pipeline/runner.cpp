#include <ATen/ops/from_blob.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/zeros.h>
#include <deepshard/comm/object_collectives.h>
#include <deepshard/common/fail.h>
#include <deepshard/common/hash.h>
#include <deepshard/parallel/pipeline/deferred_norm.h>
#include <deepshard/parallel/pipeline/runner.h>
#include <deepshard/parallel/pipeline/stage_boundary.h>
#include <deepshard/torch_ext/generators.h>
#include <deepshard/torch_ext/geometry.h>

namespace deepshard::pipeline {
namespace {

constexpr std::array kCallNames{"train_batch", "verify_batch", "eval_batch", "predict_batch"};
constexpr int64_t kComparedBatches = 2;

/// Returns a fingerprint of the micro-batches' inputs, or 0 if there are none.
int64_t fingerprint_inputs(std::span<const MicroBatch> micro) {
  uint64_t fingerprint = 0;
  for (const MicroBatch& each : micro) {
    for (const at::Tensor& input : each.inputs) {
      if (input.defined() && torch_ext::has_plain_storage(input))
        fingerprint =
            mix(fingerprint, torch_ext::fingerprint(torch_ext::element_bytes(input).cpu()));
    }
  }
  return static_cast<int64_t>(fingerprint);
}

int64_t seed_without_advancing(int64_t call) {
  const at::Tensor state = torch_ext::state_of(torch_ext::default_generators({}).front());
  return static_cast<int64_t>(mix(torch_ext::fingerprint(state), call));
}

/// Adds its lifetime to a sum of seconds.
class Timer {
 public:
  explicit Timer(double& sum) : sum_(sum) {}
  ~Timer() {
    sum_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;

 private:
  double& sum_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace

/// Holds the state of one batch while it runs.
class Runner::Run {
 public:
  Run(Runner& runner, Task task, const Batch& batch, const PassCallbacks& passes)
      : runner_(runner), stage_(runner.stage_), task_(task), batch_(batch), passes_(passes) {
    if (runner.config_.deferred_batch_norm && trains()) norms_.emplace(runner.model_);
    for (const auto& [name, buffer] : stage_.tied_buffers()) tied_.emplace(name, buffer);
    for (const Values& tensors : {runner.model_.parameters(), runner.model_.buffers()})
      std::ranges::copy_if(tensors, std::back_inserter(stage_tensors_),
                           [](const at::Tensor& tensor) {
                             return tensor.defined() && torch_ext::has_plain_storage(tensor);
                           });
  }

  Result execute_all(const std::vector<Action>& actions) {
    for (const Action& action : actions) {
      if (action.op == Action::Op::receive) arrivals_[action.peer].awaited.push_back(action.micro);
    }
    {
      const Timer timer(result_.times.total);
      for (const Action& action : actions) execute(action);
      for (const auto& [peer, neighbour] : runner_.neighbours_) neighbour.out->flush();
    }
    if (norms_) norms_->commit(passes_.batch_norm_ranks);
    for (const auto& [name, stamp] : tied_) {
      if (stamp.edited())
        fail(
            "buffer {} has changed, but its layer is tied across stages, which cannot share that; "
            "keep its uses on one stage with deepshard.pipeline.balance",
            name);
    }
    result_.times.batches = 1;
    result_.times.micro_batches = std::ssize(batch_.micro);
    return std::move(result_);
  }

 private:
  struct Live {
    StageBoundary boundary;
    at::Tensor loss{};
  };
  struct Arrivals {
    std::vector<int64_t> awaited;  // micro-batches, in order
    size_t due = 0;
    size_t expected = 0;
  };

  bool trains() const { return task_ == Task::train || task_ == Task::reference; }

  static std::string label(int64_t micro, int from, int to) {
    return fmt::format("micro-batch {}'s {} from stage {} to {}", micro,
                       from < to ? "activations" : "gradients", from, to);
  }

  void execute(const Action& action) {
    const auto [op, micro, peer] = action;
    if (op == Action::Op::forward) return forward(micro);
    if (op == Action::Op::backward) return backward(micro);
    const Neighbour& neighbour = runner_.neighbours_.at(peer);
    if (op == Action::Op::send)
      return neighbour.out->send(std::move(outgoing_.extract(peer).mapped()),
                                 label(micro, stage_.index(), peer));
    // A worker thread can already wait for the next message, which then arrives during this stage's
    // work.
    auto& [awaited, due, expected] = arrivals_[peer];
    const size_t wanted =
        std::min(awaited.size(), ++due + (neighbour.in->has_worker_thread() ? 1 : 0));
    for (; expected < wanted; ++expected)
      neighbour.in->expect(label(awaited[expected], peer, stage_.index()));
  }

  std::map<int, Message> collect(bool from_earlier) const {
    std::map<int, Message> messages;
    for (const auto& [peer, neighbour] : runner_.neighbours_) {
      if ((peer < stage_.index()) == from_earlier) messages[peer] = neighbour.in->take();
    }
    return messages;
  }

  bool recomputes(int64_t micro) const {
    const PipelineCheckpoint mode = runner_.config_.checkpoint;
    return task_ == Task::train && mode != PipelineCheckpoint::never &&
           (mode == PipelineCheckpoint::always || micro + 1 < std::ssize(batch_.micro));
  }

  LayerIO unpack(std::map<int, Message> arrived, StageBoundary& boundary) const {
    LayerIO io;
    for (auto& [peer, message] : arrived) {
      Values values = boundary.enter(peer, std::exchange(message, {}));
      const std::vector<size_t>& skips = runner_.neighbours_.at(peer).skips;
      for (size_t i = skips.size(); i-- > 0; values.pop_back()) io.skips[skips[i]] = values.back();
      if (peer + 1 == stage_.index()) io.flow = std::move(values);
    }
    return io;
  }

  std::map<int, Values> pack(const LayerIO& io) const {
    std::map<int, Values> values;
    for (const auto& [peer, neighbour] : runner_.neighbours_) {
      if (peer < stage_.index()) continue;
      Values& to_peer = values[peer] = peer == stage_.index() + 1 ? io.flow : Values();
      for (const size_t skip : neighbour.skips) to_peer.push_back(io.skips.at(skip));
    }
    return values;
  }

  void forward(int64_t micro) {
    std::map<int, Message> arrived = collect(true);
    const Timer timer(result_.times.forward);
    Live live{StageBoundary(runner_.source_)};
    passes_.forward([&] {
      LayerIO io = unpack(std::move(arrived), live.boundary);
      if (stage_.index() == 0) io.flow = passes_.place(batch_.micro[micro].inputs);
      std::optional<Values> targets;
      if (stage_.is_last() && task_ != Task::predict)
        targets = passes_.place(batch_.micro[micro].targets);
      {
        std::optional<torch_ext::DispatchModeGuard> mode_guard;
        if (norms_) mode_guard.emplace(norms_->for_pass(batch_.counts[micro] != 0));
        io = stage_.run(std::move(io), targets, mix(batch_.seed, micro), runner_.where_,
                        recomputes(micro));
      }
      outgoing_ = live.boundary.leave(pack(io), stage_tensors_, runner_.where_);
      if (!stage_.is_last()) return;
      if (targets) io.flow[0] = (live.loss = io.flow[0]).detach();
      result_.outputs.push_back(std::move(io.flow));
    });
    if (trains()) live_.emplace(micro, std::move(live));
    result_.times.most_live = std::max(result_.times.most_live, std::ssize(live_));
  }

  void backward(int64_t micro) {
    std::map<int, Message> arrived = collect(false);
    const Timer timer(result_.times.backward);
    Live live = std::move(live_.extract(micro).mapped());
    if (stage_.is_last() && !live.loss.requires_grad() && batch_.counts[micro] != 0)
      fail("the pipeline's loss depends on no parameter that needs a gradient");
    const at::Tensor root =
        stage_.is_last() ? live.loss : live.boundary.root(std::exchange(arrived, {}));
    passes_.backward(root.defined() && root.requires_grad() ? root : at::Tensor(), micro);
    outgoing_ = live.boundary.take_gradients();
  }

  Runner& runner_;
  const Stage& stage_;
  Task task_;
  const Batch& batch_;
  const PassCallbacks& passes_;
  std::optional<DeferredNorms> norms_;
  std::map<std::string, torch_ext::VersionStamp> tied_;
  Values stage_tensors_;
  std::map<int64_t, Live> live_;
  std::map<int, Arrivals> arrivals_;
  std::map<int, Message> outgoing_;  // of the last pass
  Result result_;
};

Runner::Runner(const Stage& stage, const torch::nn::Module& model, const PipelineConfig& config,
               Mesh mesh, const GroupOptions& options, at::Device where)
    : stage_(stage),
      model_(model),
      config_(config),
      mesh_(std::move(mesh)),
      where_(where),
      source_(at::zeros({}, where).requires_grad_()) {
  const Group& stages = mesh_.pipeline();
  for (const StagePair& link : stage.links()) {
    const bool sends = link.from == stage.index();
    const bool member = sends || link.to == stage.index();
    const Group forward_group = group_of(stages, member, options);
    const Group back = P2PChannel::has_worker_thread(stages, where)
                           ? group_of(stages, member, options)
                           : forward_group;
    if (!member) continue;
    Neighbour& neighbour = neighbours_[sends ? link.to : link.from];
    neighbour = {std::make_unique<P2PChannel>(forward_group, 0, where),
                 std::make_unique<P2PChannel>(back, 1, where), stage.skips_along(link)};
    if (!sends) std::swap(neighbour.out, neighbour.in);
  }
}

Batch Runner::agree(Task task, std::span<const MicroBatch> micro) {
  const char* const call = kCallNames[static_cast<size_t>(task)];
  // Only training advances the application's random generator.
  const bool trains = task == Task::train || task == Task::reference;
  const int64_t seed = trains ? at::randint(INT64_MAX, {}, at::kLong).item<int64_t>()
                              : seed_without_advancing(calls_[task]);
  const bool compares = calls_[task]++ < kComparedBatches && stage_.count() > 1 && !micro.empty();
  const std::array<int64_t, 3> mine{std::ssize(micro), seed,
                                    compares ? fingerprint_inputs(micro) : 0};
  const std::vector<int64_t> all = comm::gather_numbers(mesh_.world(), mine, call);
  const auto of = [&](int rank, size_t field) { return all[rank * mine.size() + field]; };

  const int per_stage = mesh_.stage().size();
  for (int rank = 0; rank < mesh_.world().size(); ++rank) {
    if (of(rank, 0) != of(0, 0))
      fail<comm::AllRanksError>(
          "{} got {} micro-batches on rank 0, but {} on rank {}; pass equally many, also on stages "
          "that read none",
          call, of(0, 0), of(rank, 0), rank);
    if (of(rank, 2) != 0 && of(rank, 2) != of(rank % per_stage, 2) &&
        rank >= mesh_.world().size() - per_stage)
      fail<comm::AllRanksError>(
          "{}: rank {}, a last stage, has other inputs than its first stage, so its targets would "
          "not fit; choose the samples by mesh.data().rank(), or give it no inputs",
          call, rank);
  }
  if (micro.empty()) fail<comm::AllRanksError>("{} needs a micro-batch", call);

  constexpr int64_t kNone = INT64_MIN;
  std::vector<int64_t> counts;
  for (const MicroBatch& each : micro) counts.push_back(each.count.value_or(kNone));
  mesh_.pipeline().broadcast(at::from_blob(counts.data(), {std::ssize(counts)}, at::kLong),
                             stage_.count() - 1, {"the counts"});
  Batch batch{micro, {}, static_cast<uint64_t>(of(mesh_.stage().rank(), 1))};
  for (const int64_t count : counts)
    batch.counts.push_back(count == kNone ? std::nullopt : std::optional(count));
  return batch;
}

Runner::Result Runner::run(Task task, const Batch& batch, const PassCallbacks& passes) {
  const Order order = task == Task::reference                       ? Order::one_at_a_time
                      : task != Task::train                         ? Order::forward_only
                      : config_.schedule == PipelineSchedule::gpipe ? Order::gpipe
                                                                    : Order::one_f_one_b;
  return Run(*this, task, batch, passes).execute_all(actions(order, std::ssize(batch.micro)));
}

const std::vector<Action>& Runner::actions(Order order, int64_t micro_batches) {
  auto& [count, cached] = schedules_[order];
  if (count == micro_batches) return cached;
  Schedule schedule = make_schedule(order, stage_.count(), micro_batches, stage_.links());
  if (const std::string fault = validate_schedule(schedule, stage_.links()); !fault.empty())
    fail("the pipeline's schedule is faulty: {}", fault);
  count = micro_batches;
  return cached = std::move(schedule[stage_.index()]);
}

}  // namespace deepshard::pipeline
