#include <deepshard/checkpoints/export.h>
#include <deepshard/common/fail.h>
#include <deepshard/storage/safetensors_writer.h>

namespace deepshard::checkpoints {

std::vector<storage::LazyTensor> export_tensors(
    const Reader& reader, std::optional<at::ScalarType> type,
    const std::function<std::string(const std::string&)>& rename) {
  std::vector<storage::LazyTensor> tensors;
  for (const TensorRecord& record : reader.manifest().tensors) {
    if (record.is_opaque()) continue;
    const at::ScalarType stored = reader.type_of(record);
    const at::ScalarType wanted =
        !record.buffer && at::isFloatingType(stored) ? type.value_or(stored) : stored;
    const auto make = [&reader, &record, wanted] {
      const at::Tensor values = reader.full(record, "value");
      at::Tensor cast = values.to(wanted);
      if (!cast.is_same(values) && !cast.isfinite().equal(values.isfinite()))
        fail("{} has values beyond the range of {}; choose a wider type", record.name(),
             c10::toString(wanted));
      return cast;
    };
    for (const std::string& name : record.names)
      tensors.push_back({rename(name), wanted, record.shape, make});
  }
  return tensors;
}

}  // namespace deepshard::checkpoints
