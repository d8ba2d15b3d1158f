#pragma once

#include "engine/backend.hpp"
#include "harness/causes/faults.hpp"
#include "harness/inject/planting.hpp"

namespace lockstep {

// One --inject: FAULT[=VALUE][@LAYER[:SITE]].
struct Injection {
  std::string text;
  const Fault* fault = nullptr;
  const Planter* planter = nullptr;
  double value = 0;  // NaN if the fault is to pick its own
  std::optional<int> layer;
  std::optional<SiteKind> site;

  // Cache slots that the fault needs beyond the `rows` of a run.
  size_t spare_slots(size_t rows) const;
};

bool any_needs(const std::vector<Injection>& injections, Needs what);

Injection parse_injection(std::string_view text, const ModelConfig& config);

// A backend that changes ops on their way to `inner`, whose kernels stay as they are.
std::unique_ptr<engine::Backend> with_faults(std::unique_ptr<engine::Backend> inner,
                                             const std::vector<Injection>& injections,
                                             const Model& model, Precision precision);

}  // namespace lockstep
