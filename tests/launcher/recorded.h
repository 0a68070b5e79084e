#pragma once

#include <deepshard/tests/support/files.h>
#include <gtest/gtest.h>

namespace deepshard::testing {

/// A run that was recorded from DeepSpeed, by its name in tests/reference/cases.
struct RecordedRun {
  std::string file(const std::string& which) const {
    return source_file("tests/reference/cases/" + name + "/" + which);
  }

  void expect_in(const std::vector<Json>& metrics) const {
    const std::vector<Json> expected = read_json_lines(file("expected.jsonl"));
    ASSERT_EQ(metrics.size(), expected.size());
    const double tolerance = std::stod(read_file(file("tolerance.txt")));
    for (size_t i = 0; i < expected.size(); ++i) {
      for (const auto& [key, share] :
           {std::pair{"step", 0.0}, {"lr", 1e-6}, {"loss", tolerance}, {"grad_norm", 3e-3}}) {
        const double wanted = expected[i][key];
        ASSERT_NEAR(metrics[i][key], wanted, share * wanted) << key << " of step " << i + 1;
      }
    }
  }

  std::string name;
};

}  // namespace deepshard::testing
