#include "reports/gate.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "reports/shards.hpp"

namespace lockstep::reports {
namespace {

GateCase in_error(std::string name, std::string message) {
  GateCase one{std::move(name), false, false, {}};
  one.verdict.error = std::move(message);
  return one;
}

}  // namespace

Verdict sum_up(Gate gate, bool others_judge) {
  const auto passes = [](const GateCase& one) { return one.verdict.outcome == Outcome::Pass; };
  const auto failing = std::ranges::find_if(gate.cases, &GateCase::fails);
  Verdict verdict;
  if (const GateCase* diverged = gate.first_diverged()) {
    verdict = diverged->verdict;
  } else if (failing != gate.cases.end()) {
    verdict.error = fmt::format(
        "{}: {}{}", failing->name, failing->verdict.error,
        failing->is_skipped ? "; a case may be skipped only if its block allows \"skipped\"" : "");
  } else if (std::ranges::none_of(gate.cases, passes) && !others_judge) {
    verdict.error = "nothing was judged: every case was skipped";
  } else {
    verdict.outcome = Outcome::Pass;
    for (const GateCase& one : gate.cases) verdict.add_weaknesses_of(one.verdict);
  }
  verdict.gate = std::move(gate);
  return verdict;
}

Verdict merge(std::vector<GateCase> files) {
  if (std::ranges::any_of(files,
                          [](const GateCase& file) { return file.verdict.shard.has_value(); }))
    return merge_shards(std::move(files));
  if (files.size() == 1 && !files[0].verdict.gate) return files[0].verdict;
  Gate merged;
  // By manifest, its version and the number of shards: how often each shard came.
  std::map<std::tuple<std::string, std::string, size_t>, std::map<size_t, size_t>> seen;
  for (GateCase& file : files) {
    const std::optional<Gate>& gate = file.verdict.gate;
    if (!gate) {
      merged.cases.push_back(std::move(file));
      continue;
    }
    const size_t times = ++seen[{gate->manifest, gate->manifest_id, gate->shards}][gate->shard];
    if (times > 1 && gate->shards > 1) {
      merged.cases.push_back(
          in_error(file.name, fmt::format("shard {}/{} of {} is given twice", gate->shard,
                                          gate->shards, gate->manifest)));
      continue;
    }
    merged.cases.insert(merged.cases.end(), gate->cases.begin(), gate->cases.end());
    merged.updates.insert(merged.updates.end(), gate->updates.begin(), gate->updates.end());
  }
  for (const auto& [source, counts] : seen) {
    const auto& [manifest, id, shards] = source;
    if (seen.size() == 1) std::tie(merged.manifest, merged.manifest_id) = std::tie(manifest, id);
    for (size_t shard = 1; shard <= shards; ++shard) {
      if (counts.contains(shard)) continue;
      merged.cases.push_back(in_error(
          fmt::format("shard {}/{}", shard, shards),
          fmt::format("it is missing{}",
                      seen.size() > 1 ? fmt::format(" for version {} of {}", id, manifest) : "")));
    }
  }
  Verdict all = sum_up(std::move(merged));
  if (files.size() == 1) all.next = files[0].verdict.next;
  return all;
}

}  // namespace lockstep::reports
