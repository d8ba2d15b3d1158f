#include "harness/diagnosis/inquiry.hpp"

#include <numeric>

#include "harness/diagnosis/fitting.hpp"
#include "harness/findings/cell.hpp"

namespace lockstep {
namespace {

// docs/causes.md describes these bounds.
constexpr size_t probe_rows = 32;
constexpr size_t probe_outputs = 96;
constexpr size_t proof_rows = 128;
constexpr size_t most_proof_scenes = 6;
constexpr size_t most_values_in_a_scene = size_t{1} << 20;

// At most `size` of `all`, from `first` on if there are enough.
RowRange window(RowRange all, size_t first, size_t size) {
  const size_t end = std::min(all.end, first + size);
  return {end - std::min(size, end - all.begin), end};
}

RowRange run_with(const RowSet& rows, size_t row) {
  return *std::ranges::upper_bound(rows.runs(), row, {}, &RowRange::end);
}

size_t rows_that_fit(const ReplayPlan& plan, size_t index, size_t most) {
  return std::min(most, RowSet::rows_per_part(plan.shape_of(index).cols(), most_values_in_a_scene));
}

// Of each value, in units of the noise.
Matrix squared_errors(const Scene& scene, const Cells& cells) {
  constexpr double largest = 1e6;  // so that one NaN does not outweigh everything
  Matrix errors = scene.only_in(cells, scene.clean().noise);
  for (size_t i = 0; i < errors.values.size(); ++i) {
    const double exact = scene.clean().values.exact.values[i];
    double& value = errors.values[i];
    const bool is_judged = value != not_judged && std::isfinite(exact);
    value =
        is_judged
            ? std::pow(std::min(largest, error_ratio(exact, scene.actual().values[i], value)), 2)
            : 0;
  }
  return errors;
}

double sum_of(std::span<const double> values) { return std::reduce(values.begin(), values.end()); }

// A changed program may keep a value in another type than the engine does.
void add_rounding_of(const Matrix& actual, double roundoff, Matrix& noise) {
  for (size_t i = 0; i < noise.values.size(); ++i) {
    if (noise.values[i] != not_judged && std::isfinite(actual.values[i]))
      noise.values[i] = std::hypot(noise.values[i], roundoff * actual.values[i]);
  }
}

// Among thousands of changes, some will resemble a faint fault. So a general cause may not make the
// noise much larger, and must leave no more of it than a correct engine usually does.
bool meets_the_general_bar(const Evidence& evidence) {
  const auto values = static_cast<double>(evidence.values);
  return evidence.is_sharp() ||
         (evidence.misfit <= 4 * values && evidence.remainder_squared <= values);
}

}  // namespace

Inquiry::Inquiry(const ReplayPlan& plan, const Model* model, size_t index, size_t row,
                 const reports::Finding& finding)
    : plan_(plan),
      model_(model),
      index_(index),
      row_(row),
      is_pooled_(finding.is_pooled),
      scope_(scope_of(finding, plan.timeline)),
      wide_(plan, model, index,
            window(run_with(plan.rows_to_judge(index), row), row,
                   rows_that_fit(plan, index, probe_rows))) {
  split_the_evidence();
  screened_ = chosen_ & cells_of(scope_);
  wide_.let_clues_use(screened_);
  choose_small_scenes();
}

// With only one wrong row, its columns are split instead.
void Inquiry::split_the_evidence() {
  const Matrix errors = squared_errors(wide_, {});
  std::multimap<double, size_t, std::greater<>> wrong_rows;  // by squared error
  for (size_t row = errors.rows.begin; row < errors.rows.end; ++row) {
    const double sum = sum_of(errors[row]);
    if (row == row_ || std::ranges::max(errors[row]) > noise_limit * noise_limit ||
        sum > row_rms_limit * row_rms_limit * static_cast<double>(errors.cols))
      wrong_rows.emplace(sum, row);
  }
  const bool by_rows = wrong_rows.size() > 1;
  std::vector<bool>& chosen = by_rows ? chosen_.rows : chosen_.columns;
  chosen.resize(by_rows ? plan_.timeline.size() : errors.cols);
  if (by_rows) {
    std::fill_n(chosen.begin() + static_cast<ptrdiff_t>(errors.rows.begin), errors.rows.size(),
                true);
    bool is_chosen = false;
    for (const auto& [sum, row] : wrong_rows) chosen[row] = is_chosen = !is_chosen;
  } else {
    const auto worst =
        static_cast<size_t>(std::ranges::max_element(errors[row_]) - errors[row_].begin());
    for (size_t i = worst % 2; i < chosen.size(); i += 2) chosen[i] = true;
  }
  held_out_ = chosen_;
  held_out_.rows.flip();
  held_out_.columns.flip();
}

// The glance starts at the most wrong row, and goes on until it holds a plain error.
void Inquiry::choose_small_scenes() {
  constexpr double plain_error = 5000;  // squared
  Matrix errors = squared_errors(wide_, screened_);
  const RowRange all = errors.rows;
  RowRange rows{all.begin, 0};
  for (size_t row = all.begin; row < all.end; ++row) {
    if (sum_of(errors[row]) >= sum_of(errors[rows.begin])) rows = {row, row + 1};
  }
  glanced_row_ = rows.begin;
  std::optional<RowRange> outputs;
  if (reference::output_weights(plan_.graph[index_].op) != nullptr) {
    const auto worst = static_cast<size_t>(std::ranges::max_element(errors[rows.begin]) -
                                           errors[rows.begin].begin());
    outputs = window({0, errors.cols}, worst - worst % probe_outputs, probe_outputs);
    errors = errors.columns(*outputs);
  }
  while (rows != all && sum_of(errors.slice(rows).values) < plain_error)
    rows = window(all, rows.begin, rows.size() + 1);
  glance_.emplace(wide_, rows, outputs);
  probe_.emplace(wide_, all, outputs);
}

std::optional<double> Inquiry::screen(const Scene& scene, const Hypothesis& hypothesis) const {
  const Change& change = hypothesis.change;
  if (change.admits &&
      !change.admits(wide_.actual(), wide_.only_in(cells_of(scope_), wide_.clean().noise)))
    return {};
  if (change.guess.only_noisier) return INFINITY;
  Evidence evidence;
  evidence.add(scene, screened_, scene.values_under(hypothesis));
  return evidence.is_promising() ? std::optional(evidence.misfit) : std::nullopt;
}

std::optional<double> Inquiry::try_on_glance(Hypothesis& hypothesis) const {
  if (hypothesis.is_fitted()) {
    Fit fit(*glance_, screened_, hypothesis);
    fit.search_from(hypothesis.change.starts);
    hypothesis.change.guess.value = fit.value(false);
  }
  return screen(*glance_, hypothesis);
}

std::optional<double> Inquiry::try_on_probe(Hypothesis& hypothesis) const {
  double& value = hypothesis.change.guess.value;
  if (hypothesis.is_fitted()) {
    // A faint fault also touches the values that pass, and those make the fit more precise.
    Evidence everywhere;
    everywhere.add(*probe_, chosen_, probe_->values_under(hypothesis));
    const bool is_everywhere = everywhere.misfit <= static_cast<double>(everywhere.values);
    Fit fit(*probe_, is_everywhere ? chosen_ : screened_, hypothesis);
    fit.search_from({value});
    value = fit.value(true);
  }
  return screen(*probe_, hypothesis);
}

double Inquiry::misfit_on_glance(const Hypothesis& hypothesis) const {
  Evidence evidence;
  evidence.add(*glance_, screened_, glance_->values_under(hypothesis));
  return evidence.contradicted ? INFINITY : evidence.misfit;
}

const Inquiry::Scenes& Inquiry::proof_scenes(Budget& budget) {
  if (!proof_scenes_.empty()) return proof_scenes_;
  const auto add = [&](RowRange rows) {
    if (rows == wide_.actual().rows) return proof_scenes_.push_back(&wide_);
    proof_scenes_.push_back(&larger_.emplace_back(plan_, model_, index_, rows));
    budget.spend(larger_.back().work_under(nullptr, true));
  };
  const RowSet rows = plan_.rows_to_judge(index_);
  const RowRange around = run_with(rows, row_);
  const size_t size = rows_that_fit(plan_, index_, proof_rows);
  const RowRange first = window(around, row_ - std::min(row_ - around.begin, size / 4), size);
  add(first);
  size_t left = size;
  for (const RowRange run : std::vector(rows.runs().rbegin(), rows.runs().rend())) {
    const RowRange rest = window({run == around ? first.end : run.begin, run.end}, run.end, left);
    if (rest.size() == 0 || proof_scenes_.size() == most_proof_scenes) continue;
    add(rest);
    left -= rest.size();
  }
  return proof_scenes_;
}

std::optional<Proof> Inquiry::prove_on(const Scenes& scenes, const Hypothesis& hypothesis,
                                       size_t tried) const {
  const Change& change = hypothesis.change;
  const Cells all_wrong = cells_of(scope_);
  std::vector<Replayed> predicted;
  Evidence narrowest;
  for (const Scene* scene : scenes) {
    if (change.admits &&
        !change.admits(scene->actual(), scene->only_in(all_wrong, scene->clean().noise)))
      return {};
    predicted.push_back(scene->replay_under(hypothesis));
    if (change.fault->is_general)
      add_rounding_of(scene->actual(), storage_roundoff(plan_.options.numerics),
                      predicted.back().noise);
    narrowest.add(*scene, all_wrong, predicted.back().values.exact, &predicted.back().noise);
    if (narrowest.contradicted || narrowest.worst_remainder > sharp_noise_limit) return {};
  }
  const auto evidence_in = [&](const Cells& cells) {
    Evidence evidence;
    for (size_t i = 0; i < scenes.size(); ++i)
      evidence.add(*scenes[i], cells, predicted[i].values.exact, &predicted[i].noise);
    return evidence;
  };

  Proof proof{hypothesis, {}, evidence_in({}), narrowest.is_sharp()};
  if (!proof.evidence.proves(change.guess)) {
    // A faint fault fails in only some places by chance.
    if (!proof.is_sharp || !narrowest.proves(change.guess)) return {};
    proof.scope = scope_;
    proof.evidence = narrowest;
    for (size_t i = 0; i < proof.scope.size();) {
      Scope wider = proof.scope;
      wider.erase(wider.begin() + static_cast<ptrdiff_t>(i));
      if (const Evidence evidence = evidence_in(cells_of(wider)); evidence.proves(change.guess)) {
        proof.scope = std::move(wider);
        proof.evidence = evidence;
      } else {
        ++i;
      }
    }
  }
  if (change.guess.only_noisier) return proof;
  if (change.fault->is_general && !proof.is_sharp && !meets_the_general_bar(proof.evidence))
    return {};
  // Many changes would give NaN in the same places.
  if (change.fault->is_general && !proof.evidence.follows_a_plain_shift()) return {};
  // NaN or infinity in just the places that a listed fault says needs no second look.
  const bool needs_confirming =
      tried > 1 && (change.fault->is_general || proof.evidence.foretold == 0);
  if (needs_confirming && !evidence_in(held_out_ & cells_of(proof.scope)).confirms(tried))
    return {};
  return proof;
}

double Inquiry::misfit_of(const Hypothesis& hypothesis, const Cells& cells, Budget& budget) {
  Evidence evidence;
  for (const Scene* scene : proof_scenes(budget)) {
    budget.spend(scene->work_under(&hypothesis, false));
    evidence.add(*scene, cells, scene->values_under(hypothesis));
  }
  return evidence.contradicted ? INFINITY : evidence.misfit + evidence.misfit_elsewhere;
}

// A value is offered only if the evidence bounds it. An epsilon that might be any smaller one is 0.
bool Inquiry::settle_value(Proof& proof, Budget& budget) {
  constexpr double far = 3;
  constexpr double plainly_worse = 5 * 5;  // standard errors, squared
  const Cells cells = cells_of(proof.scope);
  double& value = proof.hypothesis.change.guess.value;
  const auto misfit_at = [&](double other) {
    Hypothesis moved = proof.hypothesis;
    moved.change.guess.value = other;
    return misfit_of(moved, cells, budget);
  };
  const double as_good = misfit_at(value) + plainly_worse;
  const bool is_bounded_below = !(misfit_at(value / far) < as_good);
  if (is_bounded_below) return !(misfit_at(value * far) < as_good);
  value = 0;
  return proof.hypothesis.fault().name == "norm-eps" && misfit_at(0) < as_good;
}

std::optional<Proof> Inquiry::prove(const Hypothesis& hypothesis, size_t tried, Budget& budget) {
  const Scenes& scenes = hypothesis.change.runs_once_a_step ? Scenes{&wide_} : proof_scenes(budget);
  for (const Scene* scene : scenes) budget.spend(scene->work_under(&hypothesis, true));
  std::optional<Proof> proof = prove_on(scenes, hypothesis, tried);
  return proof && hypothesis.is_fitted() && !settle_value(*proof, budget) ? std::nullopt : proof;
}

std::optional<Proof> Inquiry::prove_on_probe(const Hypothesis& hypothesis) const {
  std::optional<Proof> proof = prove_on({&wide_}, hypothesis, 1);
  return proof && proof->is_sharp ? proof : std::nullopt;
}

}  // namespace lockstep
