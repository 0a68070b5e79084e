#pragma once

#include <deepshard/storage/durable.h>
#include <deepshard/storage/offload/allocator.h>

#include <condition_variable>
#include <mutex>

namespace deepshard::checkpoints {

/// A rank's state at one moment. Most of it cannot change before the next optimizer step, so it is
/// written in place, and only what is still unwritten by then is copied.
class Snapshot {
 public:
  /// The snapshot copies at most `budget` bytes, and beyond that waits for the disk.
  explicit Snapshot(int64_t budget) : budget_(budget) {}

  enum class Mutator { application, engine };  ///< who could change a tensor

  void add(std::string name, const at::Tensor& tensor);
  /// Adds a tensor in pieces. `range` of `source` holds its elements from `first` on. With
  /// `is_trained`, a NaN fails the checkpoint, which would otherwise replace a good one.
  void add_pieces(std::string_view kind, int64_t part, int64_t first, const std::string& tensor,
                  const storage::OffloadedTensor& source, Range range, Mutator mutator,
                  bool is_trained = false);

  /// Copies, or waits for the writing of, all that `mutator` could change. The engine can change
  /// everything. Afterwards, those tensors may change.
  void stage_snapshot(Mutator mutator);

  /// Writes the rank's file. Any thread may call it.
  storage::WriteResult write(const std::filesystem::path& file);
  /// Releases all tensors, after which nothing more is written.
  void close();

 private:
  struct Piece {
    enum class Stage { in_place, being_read, safe };

    std::string name;
    std::vector<int64_t> shape;
    storage::OffloadedTensor source;
    Range range;
    Mutator mutator;
    std::string trained{};  // the parameter's name, if it is checked for NaN
    Stage stage = Stage::in_place;
  };

  std::vector<Piece> pieces_;
  int64_t budget_;
  std::mutex mutex_;
  std::condition_variable advanced_;
};

}  // namespace deepshard::checkpoints
