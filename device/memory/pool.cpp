#include <deepshard/common/free_list.h>
#include <deepshard/device/memory/pool.h>

#include <algorithm>
#include <mutex>

namespace deepshard::device {

struct Pool::Chunk {
  std::optional<int64_t> take(int64_t room) {
    const std::scoped_lock lock(mutex);
    const std::optional<size_t> found = free.take(room);
    if (!found) return std::nullopt;
    const auto offset = static_cast<int64_t>(*found);
    reach = std::max(reach, offset + room);
    return offset;
  }

  void give(int64_t offset, int64_t room) {
    const std::scoped_lock lock(mutex);
    free.give(offset, room);
  }

  at::Tensor memory;
  int64_t size = 0;
  int64_t reach = 0;
  std::mutex mutex;
  FreeList free;
};

Pool::Pool(std::function<at::Tensor(int64_t)> allocate) : allocate_(std::move(allocate)) {}

int64_t Pool::room_for(int64_t bytes) {
  return std::max<int64_t>(1, (bytes + kAlignment - 1) / kAlignment) * kAlignment;
}

void Pool::grow(int64_t bytes) {
  const auto chunk = std::make_shared<Chunk>();
  chunk->memory = allocate_(room_for(bytes));
  chunk->size = chunk->memory.defined() ? chunk->memory.numel() : room_for(bytes);
  chunk->give(0, chunk->size);
  chunks_.push_back(chunk);
}

std::shared_ptr<const Pool::Block> Pool::take(int64_t bytes) {
  const int64_t room = room_for(bytes);
  for (size_t i = 0;; ++i) {
    if (i == chunks_.size()) grow(room);
    const std::shared_ptr<Chunk>& chunk = chunks_[i];
    const std::optional<int64_t> offset = chunk->take(room);
    if (!offset) continue;
    const at::Tensor& memory = chunk->memory;
    return {new Block{memory.defined() ? memory.narrow(0, *offset, bytes) : memory, *offset},
            [chunk, room](const Block* block) {
              chunk->give(block->offset, room);
              delete block;
            }};
  }
}

bool Pool::can_consolidate() const {
  return chunks_.size() > 1 &&
         std::ranges::all_of(chunks_, [](const auto& chunk) { return chunk.use_count() == 1; });
}

void Pool::consolidate() {
  const int64_t needed = std::max(reach(), chunks_.front()->size);
  chunks_.clear();  // first, so that the old and the new never add up
  grow(needed);
}

int64_t Pool::reserved() const {
  int64_t bytes = 0;
  for (const auto& chunk : chunks_) bytes += chunk->size;
  return bytes;
}

int64_t Pool::reach() const {
  int64_t bytes = 0;
  for (const auto& chunk : chunks_) bytes += chunk->reach;
  return bytes;
}

}  // namespace deepshard::device
