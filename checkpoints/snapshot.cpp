#include <deepshard/checkpoints/manifest.h>
#include <deepshard/checkpoints/snapshot.h>
#include <deepshard/common/fail.h>
#include <deepshard/common/trace.h>
#include <deepshard/storage/safetensors.h>
#include <deepshard/storage/safetensors_writer.h>
#include <deepshard/torch_ext/geometry.h>

namespace deepshard::checkpoints {
namespace {

// This bounds the buffers for state that is on a device or a disk, and each wait for the writer.
constexpr int64_t kLargestPiece = int64_t{4} << 20;

}  // namespace

void Snapshot::add(std::string name, const at::Tensor& tensor) {
  if (!tensor.defined() || !torch_ext::has_plain_storage(tensor) ||
      storage::stored_type_name(tensor.scalar_type()).empty())
    fail("{} cannot be saved: it is not a dense tensor of real numbers", name);
  pieces_.push_back({std::move(name),
                     tensor.sizes().vec(),
                     storage::OffloadedTensor(tensor.detach().contiguous().view(-1)),
                     {0, tensor.numel()},
                     Mutator::application});
}

void Snapshot::add_pieces(std::string_view kind, int64_t part, int64_t first,
                          const std::string& tensor, const storage::OffloadedTensor& source,
                          Range range, Mutator mutator, bool is_trained) {
  int64_t at = range.begin;
  do {  // an empty tensor still has a type
    const Range cut{at, std::min(range.end, at + kLargestPiece)};
    pieces_.push_back({piece_name(kind, part, first + at - range.begin, tensor),
                       {cut.size()},
                       source,
                       cut,
                       mutator,
                       is_trained ? tensor : ""});
    at = cut.end;
  } while (at < range.end);
}

void Snapshot::stage_snapshot(Mutator mutator) {
  const TraceSpan span(TraceEvent::Kind::copy, "securing a save");
  const auto is_exposed = [&](const Piece& piece) {
    return piece.stage != Piece::Stage::safe &&
           (mutator == Mutator::engine || piece.mutator == mutator);
  };
  // Copying starts from the end, because the writer starts from the front.
  for (size_t i = pieces_.size(); i-- > 0;) {
    std::unique_lock lock(mutex_);
    Piece& piece = pieces_[i];
    if (!is_exposed(piece) || piece.stage == Piece::Stage::being_read) continue;
    const int64_t bytes =
        piece.range.size() * static_cast<int64_t>(c10::elementSize(piece.source.type()));
    if (bytes > budget_) continue;
    budget_ -= bytes;
    const storage::OffloadedTensor source = piece.source;
    const Range range = piece.range;
    lock.unlock();
    at::Tensor copy = source.fetch(range, at::kCPU)->get();
    if (source.memory().defined() && source.memory().is_cpu()) copy = copy.clone();
    lock.lock();
    if (piece.stage != Piece::Stage::in_place) continue;
    piece.source = storage::OffloadedTensor(copy);
    piece.range = {0, range.size()};
    piece.stage = Piece::Stage::safe;
  }
  std::unique_lock lock(mutex_);
  for (const Piece& piece : pieces_) advanced_.wait(lock, [&] { return !is_exposed(piece); });
}

storage::WriteResult Snapshot::write(const std::filesystem::path& file) {
  const TraceSpan span(TraceEvent::Kind::copy, "writing a save");
  std::vector<storage::LazyTensor> tensors;
  for (const Mutator mutator : {Mutator::application, Mutator::engine}) {
    const std::scoped_lock listing(mutex_);
    for (Piece& piece : pieces_) {
      if (piece.mutator != mutator) continue;
      const auto read = [this, &piece] {
        std::unique_lock lock(mutex_);
        if (piece.stage == Piece::Stage::in_place) piece.stage = Piece::Stage::being_read;
        lock.unlock();
        at::Tensor values = piece.source.fetch(piece.range, at::kCPU)->get();
        if (!piece.trained.empty() && values.numel() > 0 && std::isnan(values.max().item<double>()))
          fail("parameter {} holds NaN, so training has diverged; load the last checkpoint",
               piece.trained);
        return values;
      };
      const auto release = [this, &piece] {
        const std::scoped_lock lock(mutex_);
        piece.stage = Piece::Stage::safe;
        piece.source = {};
        advanced_.notify_all();
      };
      tensors.push_back({piece.name, piece.source.type(), piece.shape, read, release});
    }
  }
  return storage::write_safetensors(file, std::move(tensors));
}

void Snapshot::close() {
  const std::scoped_lock lock(mutex_);
  for (Piece& piece : pieces_) {
    piece.stage = Piece::Stage::safe;
    piece.source = {};
  }
  advanced_.notify_all();
}

}  // namespace deepshard::checkpoints
