// The listed faults that are no special case of a general change, and so bring their own formula.

#include <fmt/format.h>

#include "harness/changes/change.hpp"

namespace lockstep::changes {
namespace {

std::vector<Guess> guesses_of(const Fault& fault, const Clue& clue) {
  if (fault.guesses != nullptr) return fault.guesses(clue);
  std::vector<Guess> guesses(std::max<size_t>(fault.variants.size(), 1));
  for (size_t variant = 0; variant < guesses.size(); ++variant) guesses[variant].variant = variant;
  return guesses;
}

bool may_have(const reference::Node& node, const Fault& fault) {
  return fault.suppose != nullptr && std::ranges::count(fault.sites, node.role) > 0;
}

// Its guesses come from a search, in which about a hundred schemes each round a step's inputs and
// some dozens of the weights' rows.
double work_of_schemes(const Suspect& suspect) {
  constexpr double per_value = 100 * 12;
  const reference::CodedWeight* weight = reference::large_weights(suspect.node().op);
  if (weight == nullptr || !suspect.is_the_failing_site()) return 0;
  return per_value *
         static_cast<double>((64 + suspect.clue.timeline.step_of(suspect.glanced_row).size()) *
                             weight->cols);
}

Change form_of(const Fault& fault, const Guess& guess, const Clue& clue) {
  const std::optional<Parameter>& parameter = fault.parameter;
  Change change{
      &fault, fault.variants.empty() ? "" : std::string(fault.variants.at(guess.variant)),
      fault.suppose,
      fmt::format("{} {}", guess.variant, parameter && parameter->is_fitted ? 0 : guess.value),
      guess};
  if (parameter && parameter->own != nullptr) change.own = parameter->own(clue);
  if (change.own && parameter->is_fitted) change.starts = {*change.own};
  change.for_another_op = [&fault, guess](const Clue& other) {
    return may_have(other.node, fault) ? std::optional(form_of(fault, guess, other)) : std::nullopt;
  };
  return change;
}

void add_forms_of(const Fault& fault, const Clue& clue, Changes& changes) {
  std::map<std::string, size_t> places;  // by key
  for (const Guess& guess : guesses_of(fault, clue)) {
    const Change change = form_of(fault, guess, clue);
    if (places.try_emplace(change.key, changes.size()).second) changes.push_back(change);
    if (fault.parameter && fault.parameter->is_fitted)
      changes[places[change.key]].starts.push_back(guess.value);
  }
}

}  // namespace

void listed(const Suspect& suspect, Changes& changes) {
  for (const Fault& fault : fault_table()) {
    if (may_have(suspect.node(), fault) &&
        (fault.name != "quantised" || suspect.charge(work_of_schemes(suspect))))
      add_forms_of(fault, suspect.clue, changes);
  }
}

}  // namespace lockstep::changes
