#include "harness/diagnosis/inquiry.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "harness/diagnosis/causes.hpp"
#include "harness/diagnosis/fitting.hpp"
#include "harness/support/progress.hpp"
#include "reports/wording.hpp"

namespace lockstep {
namespace {

// These bound the cost of a diagnosis, which docs/causes.md describes.
constexpr size_t probe_rows = 32;
constexpr size_t probe_outputs = 96;
constexpr size_t proof_rows = 128;
constexpr size_t most_proof_scenes = 6;
constexpr size_t dearest_span = size_t{1} << 23;

// At most `size` of `all`, from `first` on if there are enough.
RowRange window(RowRange all, size_t first, size_t size) {
  const size_t end = std::min(all.end, first + size);
  return {end - std::min(size, end - all.begin), end};
}

RowRange run_with(const RowSet& rows, size_t row) {
  return *std::ranges::upper_bound(rows.runs(), row, {}, &RowRange::end);
}

}  // namespace

Inquiry::Inquiry(const ReplayPlan& plan, const Model* model, size_t index, size_t row,
                 size_t column)
    : plan_(plan),
      model_(model),
      index_(index),
      row_(row),
      probe_(plan, model, index, window(run_with(plan.rows_to_judge(index), row), row, probe_rows),
             outputs_near(column)) {}

std::optional<Proof> Inquiry::prove(const Hypothesis& hypothesis) {
  throw_if_interrupted();
  Evidence first;
  first.add(probe_, probe_.values_under(hypothesis));
  if (!hypothesis.guess.only_noisier && !first.is_promising()) return {};
  if (scenes_.empty()) choose_scenes();
  Proof proof{hypothesis, {}};
  for (const Scene& scene : scenes_) {
    const Replayed predicted = scene.replay_under(hypothesis);
    proof.evidence.add(scene, predicted.values.exact, &predicted.noise);
    if (proof.evidence.contradicted || proof.evidence.worst_remainder > noise_limit) return {};
  }
  return proof.evidence.proves(hypothesis.guess) ? std::optional(proof) : std::nullopt;
}

std::optional<Proof> Inquiry::prove(const Fault& fault) {
  std::optional<Proof> best;
  const auto places = places_of(fault);
  for (const std::vector<SiteKind>& at : places) {
    for (const Guess& guess : guesses_of({&fault, {}, at})) {
      if (guess.only_noisier && at != places.front()) continue;
      const auto proof = prove({&fault, guess, at});
      if (proof && (!best || proof->evidence.misfit < best->evidence.misfit)) best = proof;
    }
  }
  return best;
}

reports::Cause Inquiry::describe(const Proof& proof) const {
  const auto& [hypothesis, evidence] = proof;
  const Fault& fault = *hypothesis.fault;
  std::vector<std::string_view> sites;
  for (const size_t suspect : probe_.suspects()) {
    const reference::Node& node = plan_.graph[suspect];
    if (!node.role || std::ranges::count(hypothesis.at, *node.role) == 0) continue;
    const std::string_view name = node.is_site ? node.site.name.text() : info(*node.role).name;
    if (std::ranges::count(sites, name) == 0) sites.push_back(name);
  }
  const std::string where =
      probe_.suspects().size() == 1 ? "" : fmt::format(" at {}", fmt::join(sites, ", "));
  const std::string before = evidence.foretold > 0
                                 ? fmt::format("{} are not finite", evidence.foretold)
                                 : fmt::format("they reach {:.3g}", evidence.worst_error);
  const auto own = fault.parameter ? fault.parameter->own : nullptr;
  return cause_of(
      fault,
      fmt::format("with that fault{}, {} in {} agree within {:.2g} times the noise; without it, {}",
                  where, reports::counted(evidence.values, "value"),
                  reports::counted(evidence.rows, "row"), evidence.worst_remainder, before),
      hypothesis.guess, own != nullptr ? std::optional(own(clue_of(hypothesis))) : std::nullopt);
}

bool Inquiry::concerns(const Hypothesis& hypothesis) const {
  return std::ranges::count(places_of(*hypothesis.fault), hypothesis.at) > 0;
}

std::optional<RowRange> Inquiry::outputs_near(size_t column) const {
  const reference::CodedWeight* weight = reference::output_weights(plan_.graph[index_].op);
  if (weight == nullptr) return {};
  return window({0, weight->rows}, column - column % probe_outputs, probe_outputs);
}

void Inquiry::choose_scenes() {
  const RowSet rows = plan_.rows_to_judge(index_);
  const size_t size = std::min(proof_rows, RowSet::rows_per_part(plan_.shape_of(index_).cols()));
  const RowRange first = window(run_with(rows, row_),
                                row_ - std::min(row_ - run_with(rows, row_).begin, size / 4), size);
  scenes_.emplace_back(plan_, model_, index_, first);
  size_t left = size;
  for (const RowRange run : std::vector(rows.runs().rbegin(), rows.runs().rend())) {
    const bool holds_first = run.begin <= row_ && row_ < run.end;
    const RowRange rest = window({holds_first ? first.end : run.begin, run.end}, run.end, left);
    if (rest.size() == 0 || scenes_.size() == most_proof_scenes) continue;
    scenes_.emplace_back(plan_, model_, index_, rest);
    left -= rest.size();
  }
}

// In a span, a fault may be in all the ops that it concerns or in just one kind.
std::vector<std::vector<SiteKind>> Inquiry::places_of(const Fault& fault) const {
  std::set<SiteKind> kinds;
  for (const size_t node : probe_.suspects()) {
    const std::optional<SiteKind> role = plan_.graph[node].role;
    if (role && std::ranges::count(fault.sites, *role) > 0) kinds.insert(*role);
  }
  std::vector<std::vector<SiteKind>> places;
  if (kinds.size() > 1) places.emplace_back(kinds.begin(), kinds.end());
  for (const SiteKind kind : kinds) places.push_back({kind});
  if (probe_.suspects().size() > 1)
    std::erase_if(places, [&](const auto& at) { return probe_.cost(at) > dearest_span; });
  return places;
}

Clue Inquiry::clue_of(const Hypothesis& hypothesis) const {
  const auto& suspects = probe_.suspects();
  return probe_.clue(*std::find_if(suspects.rbegin(), suspects.rend(), [&](size_t node) {
    return plan_.graph[node].role == hypothesis.at.front();
  }));
}

std::vector<Guess> Inquiry::guesses_of(const Hypothesis& placed) const {
  const Fault& fault = *placed.fault;
  const Clue clue = clue_of(placed);
  std::vector<Guess> guesses(std::max<size_t>(fault.variants.size(), 1));
  for (size_t variant = 0; variant < guesses.size(); ++variant) guesses[variant].variant = variant;
  if (fault.guesses != nullptr) {
    guesses.clear();
    for (const SiteKind kind : placed.at) {
      for (const Guess& guess : fault.guesses(clue_of({&fault, {}, {kind}}))) {
        if (std::ranges::count(guesses, guess) == 0) guesses.push_back(guess);
      }
    }
  }
  if (!fault.parameter || !fault.parameter->is_fitted) return guesses;

  std::map<size_t, std::vector<double>> starts;  // by variant
  for (const Guess& guess : guesses) starts[guess.variant].push_back(guess.value);
  guesses.clear();
  for (auto& [variant, values] : starts) {
    if (fault.parameter->own != nullptr) values.push_back(fault.parameter->own(clue));
    guesses.push_back({fit_parameter(probe_, {&fault, {0, variant}, placed.at}, values), variant});
  }
  return guesses;
}

}  // namespace lockstep
