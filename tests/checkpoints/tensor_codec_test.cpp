#include <deepshard/checkpoints/manifest.h>
#include <deepshard/checkpoints/tensor_codec.h>
#include <deepshard/engine/deepshard.h>
#include <deepshard/tests/support/expect.h>
#include <deepshard/tests/support/files.h>
#include <deepshard/tests/support/program.h>

namespace deepshard::testing {
namespace {

at::Tensor dense_values(const at::Tensor& tensor) {
  return tensor.is_quantized() ? tensor.dequantize() : tensor.to_dense();
}

TEST(TensorCodec, EveryKindOfTensorComesBack) {
  for (uint64_t seed = 0; seed < 10; ++seed) {
    at::manual_seed(seed);
    const at::Tensor values = at::randn({2 * at::randint(1, 4, {}).item<int64_t>(), 4}).relu();
    for (const at::Tensor& tensor :
         {values.t(), values.slice(0, 0, 0), values.sum(), at::complex(values, -values).conj(),
          values.to_sparse(), values.to_sparse(1), values.to_sparse_csr(), values.to_sparse_csc(),
          values.to_sparse_bsr({2, 2}), values.to_sparse_bsc({2, 2}),
          at::quantize_per_tensor(values, 0.1, 3, at::kQUInt8),
          at::quantize_per_channel(values, at::rand({4}, at::kDouble) + 0.1,
                                   at::arange(4, at::kLong), 1, at::kQInt8)}) {
      const at::Tensor decoded = checkpoints::decode_tensor(checkpoints::encode_tensor(tensor));
      EXPECT_EQ(decoded.layout(), tensor.layout());
      EXPECT_EQ(decoded.scalar_type(), tensor.scalar_type());
      EXPECT_TRUE(dense_values(decoded).equal(dense_values(tensor)));
    }
  }
}

TEST(TensorCodec, DamageIsAnError) {
  const at::Tensor outside = at::_sparse_coo_tensor_unsafe(
      at::full({1, 1}, 9, at::kLong), at::ones({1}), {3}, at::TensorOptions(at::kSparse));
  const std::string whole = checkpoints::encode_tensor(at::ones({3}));
  for (const std::string& bytes :
       {checkpoints::encode_tensor(outside), whole.substr(0, whole.size() - 2)})
    EXPECT_TRUE(fails_with("is damaged", [&] { checkpoints::decode_tensor(bytes); }));
}

// Both fixtures hold a Linear(1, 1) with these two buffers. Never write them anew.
TEST(TensorCodec, PickledAndEncodedBuffersOfEveryVersionLoad) {
  for (const char* fixture : {"version-1-pickled", "version-3"}) {
    torch::nn::Linear model(1, 1);
    const at::Tensor turns = model->register_buffer("turns", at::zeros({2}, at::kComplexFloat));
    const at::Tensor links = model->register_buffer("links", at::zeros({3, 3}).to_sparse());
    Engine engine(
        model, ConfigSource::from_text(R"({"train_batch_size": 1, "optimizer": {"type": "SGD"}})"),
        {.world = Group()});
    engine.load(source_file("tests/saves") / fixture);
    EXPECT_TRUE(turns.equal(at::complex(at::tensor({1.F, 2.F}), at::tensor({3.F, 4.F}))));
    EXPECT_TRUE(links.to_dense().equal(at::eye(3)));
  }
}

}  // namespace
}  // namespace deepshard::testing
