#pragma once

#include <deepshard/checkpoints/manifest.h>
#include <deepshard/storage/safetensors.h>
#include <deepshard/zero/params/layout.h>

namespace deepshard::checkpoints {

/// Reads any part of any tensor from a checkpoint, whatever its layout. It does not verify the
/// checksums.
class Reader {
 public:
  /// `rename` is as in LoadOptions.
  explicit Reader(const std::filesystem::path& checkpoint_dir,
                  const std::function<std::string(const std::string&)>& rename = {});

  const Manifest& manifest() const { return manifest_; }
  /// Returns the named tensor's record, or null if the checkpoint lacks it.
  const TensorRecord* find(const std::string& name) const;

  /// Reads a full tensor. `kind` is the name of an optimizer moment, or "value", which is read with
  /// all the precision that the checkpoint has.
  at::Tensor full(const TensorRecord& saved, const std::string& kind) const;
  /// Reads a range of one tensor-parallel part, in the layout that `wanted` describes.
  at::Tensor read(const TensorRecord& saved, const std::string& kind, const TensorRecord& wanted,
                  int64_t part, Range range) const;
  at::ScalarType type_of(const TensorRecord& saved) const;

  /// Returns what a rank stored as `rank/NAME`, without copying it. The tensor is undefined if it
  /// is absent.
  at::Tensor of_rank(int64_t rank, const std::string& name) const;
  /// Returns copies of a rank's tensors whose names start with `prefix`, keyed by the rest of their
  /// names.
  storage::Tensors all_of_rank(int64_t rank, const std::string& prefix) const;

 private:
  using Key = std::tuple<std::string, std::string, int64_t>;  // tensor, kind and part
  using Pieces = std::map<int64_t, at::Tensor>;               // by their first element

  const Pieces& pieces(const Key& key) const;
  at::Tensor read_range(const Key& key, Range range) const;
  at::Tensor read_precise(const Key& key, Range range) const;

  std::string name_;
  Manifest manifest_;
  std::map<std::string, const TensorRecord*> records_;
  std::map<Key, Pieces> pieces_;
  std::vector<storage::Tensors> ranks_;
};

}  // namespace deepshard::checkpoints
