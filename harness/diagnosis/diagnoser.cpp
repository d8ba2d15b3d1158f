#include "harness/diagnosis/diagnoser.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "harness/diagnosis/causes.hpp"
#include "harness/diagnosis/evidence.hpp"
#include "harness/diagnosis/fitting.hpp"
#include "harness/support/progress.hpp"
#include "reports/wording.hpp"

namespace lockstep {
namespace {

// These bound the cost of a diagnosis, which docs/method.md describes.
constexpr size_t probe_rows = 32;
constexpr size_t probe_outputs = 96;
constexpr size_t proof_rows = 128;
constexpr size_t most_proof_scenes = 6;
constexpr size_t dearest_span = size_t{1} << 23;
constexpr size_t most_fruitless_searches = 3;

// At most `size` of `all`, from `first` on if there are enough.
RowRange window(RowRange all, size_t first, size_t size) {
  const size_t end = std::min(all.end, first + size);
  return {end - std::min(size, end - all.begin), end};
}

RowRange run_with(const RowSet& rows, size_t row) {
  return *std::ranges::upper_bound(rows.runs(), row, {}, &RowRange::end);
}

struct Proof {
  Hypothesis hypothesis;
  Evidence evidence;
};

// Hypotheses are tried on a small probe, and those that survive it on all rows or a fair sample.
class Inquiry {
 public:
  Inquiry(const ReplayPlan& plan, size_t index, size_t row, size_t column)
      : plan_(plan),
        index_(index),
        row_(row),
        probe_(plan, index, window(run_with(plan.rows_to_judge(index), row), row, probe_rows),
               outputs_near(column)) {}

  std::optional<Proof> prove(const Hypothesis& hypothesis) {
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

  // The best proof of any form of the fault.
  std::optional<Proof> prove(const Fault& fault) {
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

  // With what the model says, and where in a span the fault is.
  reports::Cause describe(const Proof& proof) const {
    const auto& [hypothesis, evidence] = proof;
    const Fault& fault = *hypothesis.fault;
    std::vector<std::string_view> sites(hypothesis.at.size());
    std::ranges::transform(hypothesis.at, sites.begin(),
                           [](SiteKind kind) { return info(kind).name; });
    const std::string where =
        probe_.suspects().size() == 1 ? "" : fmt::format(" at {}", fmt::join(sites, ", "));
    const std::string before = evidence.foretold > 0
                                   ? fmt::format("{} are not finite", evidence.foretold)
                                   : fmt::format("they reach {:.3g}", evidence.worst_error);
    const auto own = fault.parameter ? fault.parameter->own : nullptr;
    return cause_of(
        fault,
        fmt::format(
            "with that fault{}, {} in {} agree within {:.2g} times the noise; without it, {}",
            where, reports::counted(evidence.values, "value"),
            reports::counted(evidence.rows, "row"), evidence.worst_remainder, before),
        hypothesis.guess, own != nullptr ? std::optional(own(clue_of(hypothesis))) : std::nullopt);
  }

  // Whether the hypothesis concerns ops of this scene.
  bool concerns(const Hypothesis& hypothesis) const {
    return std::ranges::count(places_of(*hypothesis.fault), hypothesis.at) > 0;
  }

 private:
  std::optional<RowRange> outputs_near(size_t column) const {
    const auto* product = std::get_if<reference::Linear>(&plan_.graph[index_].op);
    if (product == nullptr) return {};
    return window({0, product->weight.rows}, column - column % probe_outputs, probe_outputs);
  }

  void choose_scenes() {
    const RowSet rows = plan_.rows_to_judge(index_);
    const size_t size = std::min(proof_rows, RowSet::rows_per_part(plan_.shape_of(index_).cols()));
    const RowRange first = window(
        run_with(rows, row_), row_ - std::min(row_ - run_with(rows, row_).begin, size / 4), size);
    scenes_.emplace_back(plan_, index_, first);
    size_t left = size;
    for (auto run = rows.runs().rbegin(); run != rows.runs().rend(); ++run) {
      const bool holds_first = run->begin <= row_ && row_ < run->end;
      const RowRange rest =
          window({holds_first ? first.end : run->begin, run->end}, run->end, left);
      if (rest.size() == 0 || scenes_.size() == most_proof_scenes) continue;
      scenes_.emplace_back(plan_, index_, rest);
      left -= rest.size();
    }
  }

  // In a span, a fault may be in all the ops that it concerns or in just one kind.
  std::vector<std::vector<SiteKind>> places_of(const Fault& fault) const {
    std::set<SiteKind> kinds;
    for (const size_t node : probe_.suspects()) {
      const SiteKind kind = plan_.graph[node].site.kind;
      if (std::ranges::count(fault.sites, kind) > 0) kinds.insert(kind);
    }
    std::vector<std::vector<SiteKind>> places;
    if (kinds.size() > 1) places.emplace_back(kinds.begin(), kinds.end());
    for (const SiteKind kind : kinds) places.push_back({kind});
    if (probe_.suspects().size() > 1)
      std::erase_if(places, [&](const auto& at) { return probe_.cost(at) > dearest_span; });
    return places;
  }

  Clue clue_of(const Hypothesis& hypothesis) const {
    const auto& suspects = probe_.suspects();
    return probe_.clue(*std::find_if(suspects.rbegin(), suspects.rend(), [&](size_t node) {
      return plan_.graph[node].site.kind == hypothesis.at.front();
    }));
  }

  std::vector<Guess> guesses_of(const Hypothesis& placed) const {
    const Fault& fault = *placed.fault;
    const Clue clue = clue_of(placed);
    std::vector<Guess> guesses(std::max<size_t>(fault.variants.size(), 1));
    for (size_t variant = 0; variant < guesses.size(); ++variant)
      guesses[variant].variant = variant;
    if (fault.guesses != nullptr) guesses = fault.guesses(clue);
    if (!fault.parameter || !fault.parameter->is_fitted) return guesses;

    std::map<size_t, std::vector<double>> starts;  // by variant
    for (const Guess& guess : guesses) starts[guess.variant].push_back(guess.value);
    guesses.clear();
    for (auto& [variant, values] : starts) {
      if (fault.parameter->own != nullptr) values.push_back(fault.parameter->own(clue));
      guesses.push_back(
          {fit_parameter(probe_, {&fault, {0, variant}, placed.at}, values), variant});
    }
    return guesses;
  }

  const ReplayPlan& plan_;
  size_t index_;
  size_t row_;
  Scene probe_;
  std::deque<Scene> scenes_;
};

// The proofs that cannot be told from the best one, which comes first.
std::vector<Proof> search(Inquiry& inquiry) {
  std::vector<Proof> proofs;
  for (const Fault& fault : fault_table()) {
    if (fault.suppose == nullptr) continue;
    if (auto proof = inquiry.prove(fault)) proofs.push_back(std::move(*proof));
  }
  std::ranges::stable_sort(proofs, {}, [](const Proof& proof) { return proof.evidence.misfit; });
  const double best = proofs.empty() ? 0 : proofs.front().evidence.misfit;
  std::erase_if(proofs, [&](const Proof& proof) { return !rivals(proof.evidence.misfit, best); });
  return proofs;
}

// A stray factor is a common fault that is on no list, and several listed ones can mimic it.
bool may_be_a_factor(const Proof& proof, SiteKind site) {
  const bool factor_is_listed = site == SiteKind::Embed || site == SiteKind::AttnScores;
  return !factor_is_listed && !proof.hypothesis.guess.only_noisier &&
         rivals(proof.evidence.misfit_of_factor(), proof.evidence.misfit);
}

}  // namespace

std::optional<Hypothesis> Diagnoser::investigate(size_t index, size_t row,
                                                 reports::Finding& finding, History& history,
                                                 bool needs_quiet_rows) const {
  if (!history.named && history.fruitless_searches == most_fruitless_searches) return {};
  Inquiry inquiry(plan_, index, row, finding.head * plan_.shape_of(index).width + finding.column);
  // A fault is usually in every layer.
  std::optional<Proof> proof;
  if (history.named && inquiry.concerns(*history.named)) proof = inquiry.prove(*history.named);
  if (!proof && history.fruitless_searches < most_fruitless_searches) {
    const std::vector<Proof> proofs = search(inquiry);
    if (proofs.size() == 1 && !may_be_a_factor(proofs.front(), plan_.graph[index].site.kind)) {
      proof = proofs.front();
    } else {
      for (const Proof& one : proofs) finding.candidates.emplace_back(one.hypothesis.fault->name);
      ++history.fruitless_searches;
    }
  }
  if (!proof || (needs_quiet_rows && proof->evidence.loudest_row > loud_row)) return {};
  finding.cause = inquiry.describe(*proof);
  return history.named = proof->hypothesis;
}

void Diagnoser::examine(size_t index, SiteJudgement& judgement) {
  const Site site = plan_.graph[index].site;
  const bool fails = judgement.result.status == reports::SiteStatus::Diverges;
  // In f32 the limit is sharp enough, and a sum's errors may well point one way.
  const bool is_loud = judgement.loudest && judgement.loudest->ratio > 1 &&
                       storage_roundoff(plan_.options.numerics) > info(Precision::F32).roundoff;
  const bool has_clue = site.kind == SiteKind::AttnContext && judgement.loudest &&
                        with_unexplained_weights_.contains(site.layer);
  if (!fails && !is_loud && !has_clue) return;

  reports::Finding& finding = fails ? *judgement.finding : *judgement.loudest;
  const auto named =
      investigate(index, judgement.finding_row, finding, histories_[{site.kind, fails}], !fails);
  if (!named && site.layout() == SiteLayout::Keys && fails)
    with_unexplained_weights_.insert(site.layer);
  if (!named) return;
  if (site.kind == SiteKind::AttnContext && named->fault->shows_at != site.name())
    attention_causes_[site.layer] = *finding.cause;
  if (fails || !is_loud) return;
  judgement.finding = finding;
  judgement.result.status = reports::SiteStatus::Diverges;
  judgement.result.ratio = finding.ratio;
}

void Diagnoser::share_causes(std::vector<SiteJudgement>& judgements) const {
  for (SiteJudgement& judgement : judgements) {
    if (!judgement.finding || judgement.finding->cause) continue;
    const Site site = parse_site(judgement.result.place.path());
    if (site.layout() != SiteLayout::Keys || !attention_causes_.contains(site.layer)) continue;
    judgement.finding->cause = attention_causes_.at(site.layer);
    judgement.finding->cause->evidence.insert(0, "at attn_context, ");
    judgement.finding->candidates.clear();
  }
}

}  // namespace lockstep
