#pragma once

#include "reports/verdict.hpp"

namespace lockstep::reports {

struct ModelDifference {
  std::string kind;  // "setting", "vocabulary" or "tensor"
  std::string name;
  std::string reason;  // such as "transposed"; empty if none fits
  std::string detail;
};

// What `diff-models` found.
struct ModelComparison {
  std::string source;
  std::string conversion;
  std::vector<ModelDifference> differences;  // settings, vocabulary, then tensors in graph order
  bool compared_vocabulary = false;
  size_t compared_tensors = 0;
  std::string closest_tensor;  // of those that agree, the one nearest its limit
  double closest_ratio = 0;
  std::vector<std::string> notes;
  std::vector<std::string> gaps;  // what could not be compared

  Outcome outcome() const { return differences.empty() ? Outcome::Pass : Outcome::Diverged; }
};

std::string render_text(const ModelComparison& comparison, bool colour);
std::string render_json(const ModelComparison& comparison);

}  // namespace lockstep::reports
