#pragma once

#include <deepshard/storage/durable.h>
#include <deepshard/storage/offload/allocator.h>

#include <condition_variable>
#include <mutex>

namespace deepshard::checkpoints {

/// A rank's state at one moment. Most of it cannot change before the next update, so it is written
/// from where it lies, and only what is still unwritten by then is copied.
class Snapshot {
 public:
  /// It copies at most `budget` bytes, and beyond that waits for the disk.
  explicit Snapshot(int64_t budget) : budget_(budget) {}

  enum class Reach { program, engine };  ///< who could change it

  void add(std::string name, const at::Tensor& tensor);
  /// `range` of `source` holds a tensor's elements from `first` on. A NaN in trained values fails
  /// the save, which would otherwise take the place of a good one.
  void add_pieces(std::string_view kind, int64_t part, int64_t first, const std::string& tensor,
                  const storage::OffloadedTensor& source, Range range, Reach reach,
                  bool is_trained = false);

  /// Afterwards, whatever lies within that reach may change.
  void stage_snapshot(Reach reach);

  /// On any thread.
  storage::WriteResult write(const std::filesystem::path& file);
  /// Nothing more will be written.
  void close();

 private:
  struct Piece {
    enum class Stage { in_place, being_read, safe };

    std::string name;
    std::vector<int64_t> shape;
    storage::OffloadedTensor source;
    Range range;
    Reach reach;
    std::string trained{};  // the weight's name
    Stage stage = Stage::in_place;
  };

  std::vector<Piece> pieces_;
  int64_t budget_;
  std::mutex mutex_;
  std::condition_variable advanced_;
};

}  // namespace deepshard::checkpoints
