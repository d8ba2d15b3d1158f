#include "harness/matching/names.hpp"

#include <charconv>

namespace lockstep::matching {
namespace {

// A name with one of its numbers taken out, and that number.
using Numbered = std::pair<std::string, int64_t>;

std::vector<Numbered> numberings_of(const std::string& name) {
  constexpr const char* digits = "0123456789";
  std::vector<Numbered> found;
  for (size_t begin = name.find_first_of(digits); begin < name.size();) {
    const size_t end = std::min(name.find_first_not_of(digits, begin), name.size());
    int32_t number = 0;
    if (std::from_chars(&name[begin], &name[end], number).ec == std::errc())
      found.emplace_back(std::string(name).replace(begin, end - begin, "/"), number);
    begin = name.find_first_of(digits, end);
  }
  return found;
}

// How an engine names a site: its number is the layer's plus `shift`.
struct Habit {
  std::string name;
  int64_t shift = 0;
  size_t column = 0;

  auto operator<=>(const Habit&) const = default;
};

}  // namespace

Pairs pairs_by_name(const Probe& probe, const Pairs& found) {
  const std::vector<LooseTensor>& tensors = probe.trace.loose;
  std::map<Numbered, size_t> by_name;
  for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    for (const Numbered& name : numberings_of(tensors[tensor].name)) by_name[name] = tensor;
  }
  Pairs sure = found;
  std::erase_if(sure, [](const auto& pair) { return pair.second.distance > rounding_distance; });
  std::map<SiteName, std::map<Habit, size_t>> votes;
  for (const auto& [node, pair] : sure) {
    const Site site = probe.graph[node].site;
    for (const auto& [name, number] : numberings_of(tensors[pair.part.tensor].name)) {
      if (site.layer != no_layer) ++votes[site.name][{name, number - site.layer, pair.part.column}];
    }
  }

  Pairs named;
  for (size_t node = 0; node < probe.graph.size(); ++node) {
    const reference::Node& own = probe.graph[node];
    if (sure.contains(node) || own.site.layer == no_layer || !votes.contains(own.site.name))
      continue;
    const auto& [habit, layers] =
        *std::ranges::max_element(votes[own.site.name], {}, [](auto& one) { return one.second; });
    const auto tensor = by_name.find({habit.name, own.site.layer + habit.shift});
    if (layers < 2 || tensor == by_name.end()) continue;
    const Part part{tensor->second, habit.column,
                    own.type.row(probe.trace.timeline.longest()).cols()};
    // Where a fault makes two sites equal, the name says which of them a tensor is.
    const auto is_its_own = [&](const auto& pair) {
      const Site other = probe.graph[pair.first].site;
      return pair.second.part.overlaps(part) && votes.contains(other.name) &&
             votes[other.name].contains(habit) && votes[other.name][habit] >= layers;
    };
    if (probe.suits(node, part) && std::ranges::none_of(sure, is_its_own)) named[node] = {part};
  }
  return named;
}

}  // namespace lockstep::matching
