#include "harness/causes/hypothesis.hpp"

#include <utility>

namespace lockstep {

Hypothesis& Hypothesis::with_key(std::optional<std::string> other) {
  key = std::move(other);
  return *this;
}

Hypothesis& Hypothesis::with_value(double of_engine, std::optional<double> of_model) {
  value = of_engine;
  own = of_model;
  if (key) *key += " " + std::to_string(value);
  return *this;
}

Hypothesis& Hypothesis::with_odds(double prior) {
  odds = prior;
  return *this;
}

Hypothesis& Hypothesis::fitted_around(double of_model) {
  own = of_model;
  for (const double factor :
       {-2.0, -1.0, -0.5, 1.0 / 256, 1.0 / 16, 0.25, 0.6, 1.0, 1.5, 4.0, 16.0, 256.0})
    starts.push_back(of_model * factor);
  // An epsilon may be off by many powers of ten.
  while (std::abs(starts.back()) < 1) starts.push_back(starts.back() * 16);
  return *this;
}

Hypotheses with_joint_ones(const Hypotheses& singles, const reference::Graph& graph) {
  // By fault and key, and then by job. No job stands for all of them.
  std::map<std::pair<const Fault*, std::string>, std::map<std::string_view, Hypothesis>> groups;
  for (const Hypothesis& single : singles) {
    if (!single.key) continue;
    for (const std::string_view job :
         {std::string_view(), job_of(graph[single.ops.begin()->first])}) {
      Hypothesis& joint = groups[{single.fault, *single.key}][job];
      auto earlier = std::exchange(joint, single).ops;
      joint.ops.merge(earlier);
    }
  }
  // What predicts only noise, or a slight bias, cannot be placed within a span.
  const auto has_a_place = [](const Hypothesis& one) {
    return !one.only_adds_noise && !one.is_null;
  };
  Hypotheses all;
  for (const auto& [key, by_job] : groups) {
    const Hypothesis& everywhere = by_job.begin()->second;
    if (everywhere.ops.size() > 1 || !has_a_place(everywhere)) all.push_back(everywhere);
    for (const auto& [job, joint] : by_job) {
      if (has_a_place(joint) && joint.ops.size() > 1 && joint.ops.size() < everywhere.ops.size())
        all.push_back(joint);
    }
  }
  for (const Hypothesis& single : singles) {
    if (has_a_place(single)) all.push_back(single);
  }
  return all;
}

std::string_view job_of(const reference::Node& node) {
  if (node.is_site) return node.site.name.text();
  return node.role ? info(*node.role).name : reference::signature_of(node.op).name;
}

}  // namespace lockstep
