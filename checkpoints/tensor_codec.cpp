#include <ATen/Functions.h>
#include <deepshard/checkpoints/tensor_codec.h>
#include <deepshard/common/fail.h>

#include <nlohmann/json.hpp>

namespace deepshard::checkpoints {
namespace {

using Encoded = nlohmann::json;

constexpr std::array<std::pair<const char*, at::Layout>, 4> kCompressedLayouts{
    {{"sparse_csr", at::kSparseCsr},
     {"sparse_csc", at::kSparseCsc},
     {"sparse_bsr", at::kSparseBsr},
     {"sparse_bsc", at::kSparseBsc}}};

Encoded encode_dense(const at::Tensor& tensor) {
  const at::Tensor values = tensor.resolve_conj().resolve_neg().contiguous();
  const auto* first = static_cast<const uint8_t*>(values.const_data_ptr());
  return {{"dtype", c10::toString(values.scalar_type())},
          {"shape", values.sizes().vec()},
          {"data", Encoded::binary(std::vector<uint8_t>(first, first + values.nbytes()))}};
}

at::ScalarType type_named(const std::string& name) {
  for (int i = 0; i < static_cast<int>(at::ScalarType::Undefined); ++i) {
    if (const auto type = static_cast<at::ScalarType>(i);
        name == c10::toString(type) && !at::isQIntType(type))
      return type;
  }
  fail("it has an unknown dtype");
}

at::Tensor decode_dense(const Encoded& encoded) {
  const at::ScalarType type = type_named(encoded.at("dtype"));
  const auto& data = encoded.at("data").get_binary();
  const at::Tensor values =
      at::empty({static_cast<int64_t>(data.size() / c10::elementSize(type))}, type);
  std::copy_n(data.begin(), values.nbytes(), static_cast<uint8_t*>(values.data_ptr()));
  return values.view(encoded.at("shape").get<std::vector<int64_t>>());
}

Encoded encode_quantized(const at::Tensor& tensor) {
  if (tensor.scalar_type() != at::kQInt8 && tensor.scalar_type() != at::kQUInt8 &&
      tensor.scalar_type() != at::kQInt32)
    fail("a tensor of type {} cannot be saved", c10::toString(tensor.scalar_type()));
  Encoded encoded{{"values", encode_dense(tensor.int_repr())}};
  if (tensor.qscheme() == at::kPerTensorAffine) {
    encoded.update({{"layout", "per_tensor_affine"},
                    {"scale", tensor.q_scale()},
                    {"zero_point", tensor.q_zero_point()}});
  } else {
    encoded.update({{"layout", "per_channel_affine"},
                    {"scales", encode_dense(tensor.q_per_channel_scales())},
                    {"zero_points", encode_dense(tensor.q_per_channel_zero_points())},
                    {"axis", tensor.q_per_channel_axis()}});
  }
  return encoded;
}

Encoded encode_any(const at::Tensor& tensor) {
  if (tensor.is_quantized()) return encode_quantized(tensor);
  if (tensor.is_sparse()) {
    return {{"layout", "sparse_coo"},
            {"shape", tensor.sizes().vec()},
            {"indices", encode_dense(tensor._indices())},
            {"values", encode_dense(tensor._values())},
            {"coalesced", tensor.is_coalesced()}};
  }
  for (const auto& [name, layout] : kCompressedLayouts) {
    if (tensor.layout() != layout) continue;
    const bool by_row = layout == at::kSparseCsr || layout == at::kSparseBsr;
    return {{"layout", name},
            {"shape", tensor.sizes().vec()},
            {"compressed_indices",
             encode_dense(by_row ? tensor.crow_indices() : tensor.ccol_indices())},
            {"indices", encode_dense(by_row ? tensor.col_indices() : tensor.row_indices())},
            {"values", encode_dense(tensor.values())}};
  }
  if (tensor.layout() != at::kStrided || tensor.is_nested())
    fail("a nested or oneDNN tensor cannot be saved; keep it outside the model's buffers");
  return {{"layout", "strided"}, {"values", encode_dense(tensor)}};
}

at::Tensor decode_any(const Encoded& encoded) {
  const std::string name = encoded.at("layout");
  const auto part = [&](const char* key) { return decode_dense(encoded.at(key)); };
  at::Tensor values = part("values");
  if (name == "strided") return values;
  if (name == "per_tensor_affine")
    return at::_make_per_tensor_quantized_tensor(values, encoded.at("scale"),
                                                 encoded.at("zero_point"));
  if (name == "per_channel_affine")
    return at::_make_per_channel_quantized_tensor(values, part("scales"), part("zero_points"),
                                                  encoded.at("axis"));
  const std::vector<int64_t> shape = encoded.at("shape");
  const at::Tensor indices = part("indices");
  if (name == "sparse_coo") {
    const bool coalesced = encoded.at("coalesced");
    at::_validate_sparse_coo_tensor_args(indices, values, shape, coalesced);
    return at::_sparse_coo_tensor_unsafe(indices, values, shape,
                                         values.options().layout(at::kSparse), coalesced);
  }
  for (const auto& [known, layout] : kCompressedLayouts) {
    if (name != known) continue;
    const at::Tensor compressed = part("compressed_indices");
    at::_validate_sparse_compressed_tensor_args(compressed, indices, values, shape, layout);
    return at::_sparse_compressed_tensor_unsafe(compressed, indices, values, shape,
                                                values.options().layout(layout));
  }
  fail("it has an unknown layout");
}

}  // namespace

std::string encode_tensor(const at::Tensor& tensor) {
  std::string bytes;
  Encoded::to_msgpack(encode_any(tensor.detach().cpu()), bytes);
  return bytes;
}

at::Tensor decode_tensor(std::string_view bytes) {
  try {
    return decode_any(Encoded::from_msgpack(bytes));
  } catch (const c10::Error& fault) {
    fail("a tensor of the checkpoint is damaged: {}", fault.msg());
  } catch (const std::exception& fault) {
    fail("a tensor of the checkpoint is damaged: {}", fault.what());
  }
}

}  // namespace deepshard::checkpoints
