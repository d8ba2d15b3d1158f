#include "harness/diagnosis/hypothesis.hpp"

namespace lockstep {

Hypotheses with_joint_ones(const Hypotheses& singles, const reference::Graph& graph) {
  // By fault and key, and then by job. No job stands for all of them.
  std::map<std::pair<const Fault*, std::string>, std::map<std::string_view, Hypothesis>> groups;
  for (const Hypothesis& single : singles) {
    if (single.change.key.empty()) continue;
    const auto& [node, suppose] = *single.ops.begin();
    for (const std::string_view job : {std::string_view(), job_of(graph[node])}) {
      Hypothesis& joint = groups[{single.change.fault, single.change.key}][job];
      joint.change = single.change;
      joint.generator = single.generator;
      joint.ops[node] = suppose;
    }
  }
  // What predicts only noise, or a slight bias, cannot be placed within a span.
  const auto has_a_place = [](const Change& change) {
    return !change.guess.only_noisier && !change.is_decoy;
  };
  Hypotheses all;
  for (const auto& [key, by_job] : groups) {
    const Hypothesis& everywhere = by_job.begin()->second;
    if (everywhere.ops.size() > 1 || !has_a_place(everywhere.change)) all.push_back(everywhere);
    for (const auto& [job, joint] : by_job) {
      if (has_a_place(joint.change) && joint.ops.size() > 1 &&
          joint.ops.size() < everywhere.ops.size())
        all.push_back(joint);
    }
  }
  for (const Hypothesis& single : singles) {
    if (has_a_place(single.change)) all.push_back(single);
  }
  return all;
}

std::string_view job_of(const reference::Node& node) {
  if (node.is_site) return node.site.name.text();
  return node.role ? info(*node.role).name : unnamed_job;
}

}  // namespace lockstep
