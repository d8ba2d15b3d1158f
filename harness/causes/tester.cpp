#include "harness/causes/tester.hpp"

#include <numeric>

#include "harness/causes/fitting.hpp"
#include "harness/findings/cell.hpp"

namespace lockstep {
namespace {

// These bound what each look at a hypothesis costs.
constexpr size_t screened_rows = 32;
constexpr size_t screened_outputs = 96;
constexpr size_t most_proof_rows = 128;
constexpr size_t most_proof_parts = 6;
constexpr size_t most_values_at_once = size_t{1} << 20;

// At most `size` of `all`, from `first` on if there are enough.
RowRange window(RowRange all, size_t first, size_t size) {
  const size_t end = std::min(all.end, first + size);
  return {end - std::min(size, end - all.begin), end};
}

RowRange run_with(const RowSet& rows, size_t row) {
  return *std::ranges::upper_bound(rows.runs(), row, {}, &RowRange::end);
}

size_t rows_that_fit(const ReplayPlan& plan, size_t index, size_t most) {
  return std::min(most, RowSet::rows_per_part(plan.shape_of(index).cols(), most_values_at_once));
}

// Of each value, in units of the noise.
Matrix squared_errors(const TestRows& tested, const Cells& cells) {
  constexpr double largest = 1e6;  // so that one NaN does not outweigh everything
  Matrix errors = tested.only_in(cells, tested.faultless().noise);
  for (size_t i = 0; i < errors.values.size(); ++i) {
    const double exact = tested.faultless().values.exact.values[i];
    double& value = errors.values[i];
    const bool is_judged = value != not_judged && std::isfinite(exact);
    value =
        is_judged
            ? std::pow(std::min(largest, error_ratio(exact, tested.actual().values[i], value)), 2)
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

Tester::Tester(const ReplayPlan& plan, const reference::Lifted& lifted, size_t index, size_t row,
               const reports::Finding& finding)
    : plan_(plan),
      lifted_(lifted),
      index_(index),
      row_(row),
      is_pooled_(finding.is_pooled),
      scope_(scope_of(finding, plan.timeline_of(index))),
      around_(plan, lifted, index,
              window(run_with(plan.rows_to_judge(index), row), row,
                     rows_that_fit(plan, index, screened_rows))) {
  split_the_evidence();
  screened_ = chosen_ & cells_of(scope_);
  around_.show_generators_only(screened_);
  choose_small_parts();
}

// With only one wrong row, its columns are split instead.
void Tester::split_the_evidence() {
  const Matrix errors = squared_errors(around_, {});
  std::multimap<double, size_t, std::greater<>> wrong_rows;  // by squared error
  for (size_t row = errors.rows.begin; row < errors.rows.end; ++row) {
    const double sum = sum_of(errors[row]);
    if (row == row_ || std::ranges::max(errors[row]) > noise_limit * noise_limit ||
        sum > row_rms_limit * row_rms_limit * static_cast<double>(errors.cols))
      wrong_rows.emplace(sum, row);
  }
  const bool by_rows = wrong_rows.size() > 1;
  std::vector<bool>& chosen = by_rows ? chosen_.rows : chosen_.columns;
  chosen.resize(by_rows ? plan_.timeline_of(index_).size() : errors.cols);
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

// The first look starts at the worst row, and goes on until it holds a clear error.
void Tester::choose_small_parts() {
  constexpr double plain_error = 5000;  // squared
  Matrix errors = squared_errors(around_, screened_);
  const RowRange all = errors.rows;
  RowRange rows{all.begin, 0};
  for (size_t row = all.begin; row < all.end; ++row) {
    if (sum_of(errors[row]) >= sum_of(errors[rows.begin])) rows = {row, row + 1};
  }
  worst_row_ = rows.begin;
  std::optional<RowRange> outputs;
  if (reference::output_weights(plan_.graph[index_].op) != nullptr) {
    const auto worst = static_cast<size_t>(std::ranges::max_element(errors[rows.begin]) -
                                           errors[rows.begin].begin());
    outputs = window({0, errors.cols}, worst - worst % screened_outputs, screened_outputs);
    errors = errors.columns(*outputs);
  }
  while (rows != all && sum_of(errors.slice(rows).values) < plain_error)
    rows = window(all, rows.begin, rows.size() + 1);
  worst_.emplace(around_, rows, outputs);
  screening_.emplace(around_, all, outputs);
}

std::optional<double> Tester::screen(const TestRows& tested, const Hypothesis& hypothesis) const {
  if (hypothesis.admits &&
      !hypothesis.admits(around_.actual(),
                         around_.only_in(cells_of(scope_), around_.faultless().noise)))
    return {};
  if (hypothesis.only_adds_noise) return INFINITY;
  Evidence evidence;
  evidence.add(tested, screened_, tested.values_under(hypothesis));
  return evidence.is_promising() ? std::optional(evidence.misfit) : std::nullopt;
}

std::optional<double> Tester::try_on_worst(Hypothesis& hypothesis) const {
  if (hypothesis.is_fitted())
    hypothesis.value = fitted_value(*worst_, screened_, hypothesis, hypothesis.starts, false);
  return screen(*worst_, hypothesis);
}

std::optional<double> Tester::try_on_screening(Hypothesis& hypothesis) const {
  double& value = hypothesis.value;
  if (hypothesis.is_fitted()) {
    // A faint fault also touches the values that pass, and those make the fit more precise.
    Evidence everywhere;
    everywhere.add(*screening_, chosen_, screening_->values_under(hypothesis));
    const bool is_everywhere = everywhere.misfit <= static_cast<double>(everywhere.values);
    value =
        fitted_value(*screening_, is_everywhere ? chosen_ : screened_, hypothesis, {value}, true);
  }
  return screen(*screening_, hypothesis);
}

double Tester::misfit_on_worst(const Hypothesis& hypothesis) const {
  Evidence evidence;
  evidence.add(*worst_, screened_, worst_->values_under(hypothesis));
  return evidence.contradicted ? INFINITY : evidence.misfit;
}

const Tester::AllRows& Tester::proof_rows(Budget& budget) {
  if (!proof_rows_.empty()) return proof_rows_;
  const auto add = [&](RowRange rows) {
    if (rows == around_.actual().rows) return proof_rows_.push_back(&around_);
    proof_rows_.push_back(&larger_.emplace_back(plan_, lifted_, index_, rows));
    budget.spend(larger_.back().work_under(nullptr, true));
  };
  const RowSet rows = plan_.rows_to_judge(index_);
  const RowRange around = run_with(rows, row_);
  const size_t size = rows_that_fit(plan_, index_, most_proof_rows);
  const RowRange first = window(around, row_ - std::min(row_ - around.begin, size / 4), size);
  add(first);
  size_t left = size;
  for (const RowRange run : std::vector(rows.runs().rbegin(), rows.runs().rend())) {
    const RowRange rest = window({run == around ? first.end : run.begin, run.end}, run.end, left);
    if (rest.size() == 0 || proof_rows_.size() == most_proof_parts) continue;
    add(rest);
    left -= rest.size();
  }
  return proof_rows_;
}

std::optional<Proof> Tester::prove_on(const AllRows& parts, const Hypothesis& hypothesis,
                                      size_t tried) const {
  const Cells all_wrong = cells_of(scope_);
  std::vector<Replayed> predicted;
  Evidence narrowest;
  for (const TestRows* tested : parts) {
    if (hypothesis.admits &&
        !hypothesis.admits(tested->actual(), tested->only_in(all_wrong, tested->faultless().noise)))
      return {};
    predicted.push_back(tested->replay_under(hypothesis));
    if (hypothesis.fault->is_general())
      add_rounding_of(tested->actual(), storage_roundoff(plan_.options.numerics),
                      predicted.back().noise);
    narrowest.add(*tested, all_wrong, predicted.back().values.exact, &predicted.back().noise);
    if (narrowest.contradicted || narrowest.worst_remainder > sharp_noise_limit) return {};
  }
  const auto evidence_in = [&](const Cells& cells) {
    Evidence evidence;
    for (size_t i = 0; i < parts.size(); ++i)
      evidence.add(*parts[i], cells, predicted[i].values.exact, &predicted[i].noise);
    return evidence;
  };

  Proof proof{hypothesis, {}, evidence_in({}), narrowest.is_sharp()};
  if (!proof.evidence.proves(hypothesis)) {
    // A faint fault fails in only some places by chance.
    if (!proof.is_sharp || !narrowest.proves(hypothesis)) return {};
    proof.scope = scope_;
    proof.evidence = narrowest;
    for (size_t i = 0; i < proof.scope.size();) {
      Scope wider = proof.scope;
      wider.erase(wider.begin() + static_cast<ptrdiff_t>(i));
      if (const Evidence evidence = evidence_in(cells_of(wider)); evidence.proves(hypothesis)) {
        proof.scope = std::move(wider);
        proof.evidence = evidence;
      } else {
        ++i;
      }
    }
  }
  if (hypothesis.only_adds_noise) return proof;
  if (hypothesis.fault->is_general() && !proof.is_sharp && !meets_the_general_bar(proof.evidence))
    return {};
  // Many changes would give NaN in the same places.
  if (hypothesis.fault->is_general() && !proof.evidence.follows_a_plain_shift()) return {};
  // NaN or infinity in just the places that a listed fault says needs no second look.
  const bool needs_confirming =
      tried > 1 && (hypothesis.fault->is_general() || proof.evidence.foretold == 0);
  if (needs_confirming && !evidence_in(held_out_ & cells_of(proof.scope)).confirms(tried))
    return {};
  return proof;
}

double Tester::misfit_of(const Hypothesis& hypothesis, const Cells& cells, Budget& budget) {
  Evidence evidence;
  for (const TestRows* tested : proof_rows(budget)) {
    budget.spend(tested->work_under(&hypothesis, false));
    evidence.add(*tested, cells, tested->values_under(hypothesis));
  }
  return evidence.contradicted ? INFINITY : evidence.misfit + evidence.misfit_elsewhere;
}

// A value is offered only if the evidence bounds it. An epsilon that might be any smaller one is 0.
bool Tester::settle_value(Proof& proof, Budget& budget) {
  constexpr double far = 3;
  constexpr double plainly_worse = 5 * 5;  // standard errors, squared
  const Cells cells = cells_of(proof.scope);
  double& value = proof.hypothesis.value;
  const auto misfit_at = [&](double other) {
    Hypothesis moved = proof.hypothesis;
    moved.value = other;
    return misfit_of(moved, cells, budget);
  };
  const double as_good = misfit_at(value) + plainly_worse;
  const bool is_bounded_below = !(misfit_at(value / far) < as_good);
  if (is_bounded_below) return !(misfit_at(value * far) < as_good);
  value = 0;
  return proof.hypothesis.fault->parameter.value().may_be_zero && misfit_at(0) < as_good;
}

std::optional<Proof> Tester::prove(const Hypothesis& hypothesis, size_t tried, Budget& budget) {
  const AllRows& parts = hypothesis.runs_once_a_step ? AllRows{&around_} : proof_rows(budget);
  for (const TestRows* tested : parts) budget.spend(tested->work_under(&hypothesis, true));
  std::optional<Proof> proof = prove_on(parts, hypothesis, tried);
  return proof && hypothesis.is_fitted() && !settle_value(*proof, budget) ? std::nullopt : proof;
}

std::optional<Proof> Tester::prove_around(const Hypothesis& hypothesis) const {
  std::optional<Proof> proof = prove_on({&around_}, hypothesis, 1);
  return proof && proof->is_sharp ? proof : std::nullopt;
}

}  // namespace lockstep
