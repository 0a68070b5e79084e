#pragma once

#include <deepshard/checkpoints/manifest.h>
#include <deepshard/storage/safetensors.h>
#include <deepshard/zero/params/layout.h>

namespace deepshard::checkpoints {

/// Takes any part of any tensor from a save, whatever its layout. It does not check the checksums.
class Reader {
 public:
  explicit Reader(const std::filesystem::path& save);

  const Manifest& manifest() const { return manifest_; }
  /// Null if it is absent.
  const TensorRecord* find(const std::string& name) const;

  /// `kind` is a moment's name, or "value", which comes with all the precision that the save has.
  at::Tensor full(const TensorRecord& saved, const std::string& kind) const;
  /// Some elements of one part, as `wanted` lays the tensor out.
  at::Tensor read(const TensorRecord& saved, const std::string& kind, const TensorRecord& wanted,
                  int64_t part, Range range) const;
  at::ScalarType type_of(const TensorRecord& saved) const;

  /// What a rank stored as `rank/NAME`, not copied. Undefined if it is absent.
  at::Tensor of_rank(int64_t rank, const std::string& name) const;
  /// Copies of those whose names start so, by the rest of their names.
  storage::Tensors all_of_rank(int64_t rank, const std::string& prefix) const;

 private:
  using Key = std::tuple<std::string, std::string, int64_t>;  // tensor, kind and part
  using Pieces = std::map<int64_t, at::Tensor>;               // by their first element

  const Pieces& pieces(const Key& key) const;
  at::Tensor stretch(const Key& key, Range range) const;
  at::Tensor precise(const Key& key, Range range) const;

  std::string name_;
  Manifest manifest_;
  std::map<std::string, const TensorRecord*> records_;
  std::map<Key, Pieces> pieces_;
  std::vector<storage::Tensors> ranks_;
};

}  // namespace deepshard::checkpoints
