#include <ATen/ATen.h>
#include <deepshard/activation/store/tensor_packer.h>
#include <deepshard/device/memory/pool.h>
#include <deepshard/tests/support/expect.h>

#include <random>

namespace deepshard::testing {
namespace {

TEST(TensorPacker, AnyViewComesBackWithItsStridesAndAlignmentInNoMoreBytes) {
  std::mt19937 random(1);
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  for (int round = 0; round < 1000; ++round) {
    std::vector<int64_t> sizes(below(4));
    std::vector<int64_t> strides(sizes.size());
    for (size_t d = 0; d < sizes.size(); ++d) {
      sizes[d] = 1 + below(5);
      strides[d] = below(3) == 0 ? below(3) : below(30);
    }
    const at::ScalarType type =
        std::array{at::kBool, at::kBFloat16, at::kFloat, at::kLong}[below(4)];
    const at::Tensor view = at::randint(type == at::kBool ? 2 : 200, {500})
                                .to(type)
                                .as_strided(sizes, strides, below(70));
    const activation::TensorPacker packing(view);
    const at::Tensor bytes = packing.pack(view);
    EXPECT_LE(bytes.nbytes(), view.nbytes());
    const at::Tensor buffer = at::zeros({packing.lead() + bytes.numel()}, at::kByte);
    buffer.slice(0, packing.lead()).copy_(bytes);
    const at::Tensor back = packing.unpack(buffer);
    ASSERT_TRUE(identical(back, view));
    ASSERT_EQ(back.strides(), view.strides());
    ASSERT_EQ(reinterpret_cast<uintptr_t>(back.const_data_ptr()) % 64,
              reinterpret_cast<uintptr_t>(view.const_data_ptr()) % 64);
  }
}

TEST(Pool, BlocksNeverOverlapAndARepeatedPatternNeedsOneAllocation) {
  std::mt19937 random(1);
  int allocations = 0;
  device::Pool pool([&](int64_t bytes) {
    ++allocations;
    return at::empty({bytes}, at::kByte);
  });
  std::vector<int64_t> sizes(50);
  for (int64_t& size : sizes) size = static_cast<int64_t>(random() % 3000);
  for (int step = 0; step < 3; ++step) {
    allocations = 0;
    std::vector<std::shared_ptr<const device::Pool::Block>> blocks(sizes.size());
    for (size_t i = 0; i < sizes.size(); ++i)
      (blocks[i] = pool.take(sizes[i]))->bytes.fill_(static_cast<int>(i));
    for (size_t i = 0; i < sizes.size(); ++i)
      EXPECT_TRUE(blocks[i]->bytes.eq(static_cast<int>(i)).all().item<bool>());
    EXPECT_EQ(allocations > 0, step == 0);
    EXPECT_FALSE(pool.can_consolidate());
    blocks.clear();
    EXPECT_EQ(pool.can_consolidate(), step == 0);
    if (step == 0) pool.consolidate();
  }
}

}  // namespace
}  // namespace deepshard::testing
