#include "harness/replies/scorecard.hpp"

#include <fmt/format.h>

#include <bit>

#include "harness/findings/tally.hpp"

namespace lockstep::replies {
namespace {

// The most that a correct engine's errors come to over very many rows, in units of the noise.
constexpr double steady_limit = 1.3;
// What chance adds to that in one row, as a multiple.
constexpr double room_for_chance = 3;
// The same two for the part of the errors that lies along one direction. The second multiplies the
// fit's own error.
constexpr double steady_limit_along = 0.3;
constexpr double room_along = 6;

// "64-127"
std::string positions_around(int32_t position) {
  const auto first = std::bit_floor(static_cast<uint32_t>(position) / 16) * 16;
  return fmt::format("positions {}-{}", first, std::max(2 * first, 16U) - 1);
}

// The row from which the errors are most clearly above the noise. One huge error counts as little
// more than a large one.
std::optional<size_t> start_of_wrong_rows(const Errors& errors, RowRange places) {
  constexpr double usual = 2 * steady_limit * steady_limit;
  std::pair<double, std::optional<size_t>> best;
  double sum = 0;
  for (size_t place = places.end; place-- > places.begin;) {
    sum += std::min(mean_square(errors[place]), 4 * usual) - usual;
    if (sum > best.first) best = {sum, place};
  }
  return best.second;
}

reports::Finding finding_in(const Residuals& residuals, size_t place) {
  const Observation& seen = residuals.batch.observations[place];
  const ComparedRow& row = residuals.rows[place];
  const Reply& reply = residuals.batch.replies[seen.reply];
  reports::Finding finding =
      finding_at({sites::logits}, residuals.batch.timeline, seen.row, "replies");
  finding.sequence = static_cast<int32_t>(reply.number);
  finding.step = finding.position + 1 - static_cast<int32_t>(reply.prompt.size());
  const std::vector<double>& errors = residuals.errors[place];
  const auto size_at = [&](size_t i) {
    return std::isnan(seen.listed[i].value) ? HUGE_VAL : std::abs(errors[i]);
  };
  size_t worst = 0;
  for (size_t i = 0; i < errors.size(); ++i) worst = size_at(i) > size_at(worst) ? i : worst;
  const bool is_omitted = row.omission > size_at(worst);
  finding.column = static_cast<size_t>(is_omitted ? row.unlisted.id : seen.listed[worst].id);
  finding.expected = is_omitted ? row.unlisted.value : row.expected[worst];
  finding.actual = is_omitted ? -HUGE_VAL : seen.listed[worst].value;
  finding.noise = row.noise;
  return finding;
}

}  // namespace

void Pool::add(std::span<const double> errors) {
  ++rows;
  squares += mean_square(errors);
  // The errors of one row have much in common, so a long list is worth only a few lone values.
  evidence += std::clamp(std::sqrt(static_cast<double>(errors.size() - 1)) / 4, 0.25, 1.0);
}

double Pool::limit(size_t alike) const {
  const double room = room_for_chance * (1 + std::log10(static_cast<double>(alike)) / 4);
  return steady_limit * (1 + room / std::sqrt(evidence));
}

void Scorecard::Direction::add(std::span<const double> errors,
                               std::span<const double> errors_under_it) {
  double product = 0;
  double square = 0;
  for (size_t i = 0; i < errors.size(); ++i) {
    const double change = errors[i] - errors_under_it[i];
    product += errors[i] * change / static_cast<double>(errors.size());
    square += change * change / static_cast<double>(errors.size());
  }
  if (!std::isfinite(product + square)) return;
  along += product;
  length += square;
  moments = {moments[0] + product * product, moments[1] + product * square,
             moments[2] + square * square};
}

reports::ReplyTest Scorecard::Direction::test(size_t rows) const {
  const double slope = along / length;
  const double scatter =
      std::max(0.0, moments[0] - 2 * slope * moments[1] + slope * slope * moments[2]);
  const double per_row = 1 / std::sqrt(length * static_cast<double>(rows));
  return {"direction", name, rows, std::abs(along) * per_row,
          steady_limit_along + room_along * std::sqrt(scatter) * per_row};
}

Scorecard::Scorecard(size_t replies, size_t tokens, std::span<const Hypothesis> directions)
    : replies_(replies), tokens_(tokens) {
  for (const Hypothesis& one : directions) directions_.push_back({std::string(one.fault->name)});
}

Scorecard::Scorecard(const Residuals& residuals)
    : Scorecard(residuals.batch.replies.size(), residuals.rows.size()) {
  add(residuals);
}

Scorecard::Group& Scorecard::group(const std::string& by, const std::string& name) {
  constexpr size_t most_groups = 64;  // a file may name any number of conditions
  const std::string own = groups_.size() < most_groups || by != "condition" ? name : "others";
  const auto found = std::ranges::find_if(groups_, [&](const Group& one) {
    return one.by == by && (one.name == name || one.name == own);
  });
  return found != groups_.end() ? *found : groups_.emplace_back(Group{by, own});
}

void Scorecard::add(const Residuals& residuals) {
  const std::vector<Observation>& all = residuals.batch.observations;
  for (RowRange places; places.end < all.size();) {
    places = {places.end,
              places.end + residuals.batch.replies[all[places.end].reply].output.size()};
    add_reply(residuals, places);
  }
}

void Scorecard::add_reply(const Residuals& residuals, RowRange places) {
  const Reply& reply = residuals.batch.replies[residuals.batch.observations[places.begin].reply];
  const auto position_of = [&](size_t place) {
    return static_cast<int32_t>(reply.prompt.size() - 1 + place - places.begin);
  };
  const auto keep_worst = [&](reports::ReplyTest& worst, size_t rows, double error, double limit) {
    const bool is_worse = worst.rows == 0 || error / limit > worst.ratio();
    if (is_worse) worst = {worst.by, fmt::format("reply {}", reply.number), rows, error, limit};
    return is_worse;
  };
  Pool own;
  double worst_ratio = 0;
  std::optional<size_t> first_wrong;
  for (size_t place = places.begin; place < places.end; ++place) {
    const std::vector<double>& errors = residuals.errors[place];
    Pool row;
    for (Pool* pool : {&row, &own, &whole_}) pool->add(errors);
    for (size_t i = 0; i < directions_.size(); ++i)
      directions_[i].add(errors, residuals.under_others[i][place]);
    add_drift(residuals, place);
    // The omitted token and the list's lowest both have an error, and it is one value of many.
    const double error = std::max(row.rms(), residuals.rows[place].omission / 3);
    if (keep_worst(worst_row_, 1, error, row.limit(tokens_)) && !shows_a_wrong_reply_)
      shown_ = finding_in(residuals, place);
    worst_ratio = std::max(worst_ratio, error / row.limit(tokens_));
    wrong_rows_ += error > row.limit(tokens_) ? 1 : 0;
    if (worst_ratio > 1 && !first_wrong) first_wrong = place;
  }
  keep_worst(worst_reply_, own.rows, own.rms(), own.limit(replies_));
  if (own.rms() > own.limit(replies_)) {
    const auto start = start_of_wrong_rows(residuals.errors, places);
    first_wrong = std::min(first_wrong.value_or(SIZE_MAX),
                           start.value_or(first_wrong.value_or(places.begin)));
  }

  for (size_t place = places.begin; place < places.end; ++place) {
    const auto add_to = [&](const std::string& by, const std::string& name) {
      Group& one = group(by, name);
      one.pool.add(residuals.errors[place]);
      one.first_position = std::min(one.first_position, position_of(place));
      if (place == first_wrong)
        one.wrong_from = std::min(one.wrong_from.value_or(INT32_MAX), position_of(place));
    };
    if (!reply.condition.empty()) add_to("condition", reply.condition);
    add_to("position", positions_around(position_of(place)));
    add_to("phase", place == places.begin ? "prefill" : "decode");
  }
  if (first_wrong && (!shows_a_wrong_reply_ || position_of(*first_wrong) < shown_.position)) {
    shown_ = finding_in(residuals, *first_wrong);
    shows_a_wrong_reply_ = true;
  }
  keep({reply, std::max(worst_ratio, own.rms() / own.limit(replies_)),
        first_wrong ? std::optional(*first_wrong - places.begin) : std::nullopt});
}

void Scorecard::add_drift(const Residuals& residuals, size_t place) {
  const ComparedRow& row = residuals.rows[place];
  const std::vector<Logprob>& listed = residuals.batch.observations[place].listed;
  double squares = 0;
  for (size_t i = 0; i < listed.size(); ++i) {
    const double difference = reports::bounded(std::abs(listed[i].value - row.expected[i]));
    drift_.largest_difference = std::max(drift_.largest_difference, difference);
    squares += difference * difference;
  }
  // A lone logprob may be nearly 0.
  drift_.relative =
      std::max(drift_.relative,
               std::sqrt(squares / std::max(1.0, reference::dot(row.expected, row.expected))));
  drift_.mean_kl += reports::bounded(row.kl);
  drift_.largest_kl = std::max(drift_.largest_kl, reports::bounded(row.kl));
  kl_of_noise_ += row.kl_of_noise;
  ++drift_.rows;
  drift_.same_top += row.has_same_top.value_or(true) ? 1 : 0;
  drift_.knows_top |= row.has_same_top.has_value();
}

void Scorecard::keep(Witness witness) {
  constexpr size_t worst_kept = 12;
  constexpr size_t tokens_kept = 256;  // from where it goes wrong
  witness.reply = shortened(std::move(witness.reply), witness.wrong_from.value_or(0) + tokens_kept);
  witnesses_.push_back(std::move(witness));
  // The one with the shortest prompt is the cheapest to try things on, and stays in front.
  std::ranges::stable_sort(witnesses_, {},
                           [](const Witness& one) { return one.reply.prompt.size(); });
  if (witnesses_.size() > 1 + worst_kept)
    witnesses_.erase(
        std::ranges::min_element(witnesses_.begin() + 1, witnesses_.end(), {}, &Witness::ratio));
}

std::vector<reports::ReplyTest> Scorecard::tests() const {
  std::vector<reports::ReplyTest> all{
      {"run", "all replies", whole_.rows, whole_.rms(), whole_.limit()}};
  for (const Group& one : groups_) {
    all.push_back({one.by, one.name, one.pool.rows, one.pool.rms(), one.pool.limit(groups_.size()),
                   one.wrong_from});
    if (all.back().ratio() > 1 && !one.wrong_from) all.back().wrong_from = one.first_position;
  }
  std::ranges::stable_sort(all.begin() + 1, all.end(), {}, &reports::ReplyTest::by);
  all.insert(all.end(), {worst_reply_, worst_row_});
  // A fit to a few rows has no scatter to go by.
  constexpr double least_evidence = 16;
  for (const Direction& one : directions_) {
    if (one.length > 0 && whole_.evidence >= least_evidence) all.push_back(one.test(whole_.rows));
  }
  return all;
}

double Scorecard::ratio() const {
  return std::ranges::max(tests(), {}, &reports::ReplyTest::ratio).ratio();
}

std::optional<reports::Finding> Scorecard::finding() const {
  if (ratio() <= 1) return std::nullopt;
  reports::Finding finding = shown_;
  finding.ratio = ratio();
  finding.is_pooled = wrong_rows_ == 0;
  finding.limit = worst_row_.limit * finding.noise.value_or(0);
  finding.wrong_rows = wrong_rows_;
  finding.rows = whole_.rows;
  const std::vector<reports::ReplyTest> all = tests();
  const auto fails_by_size = [](const auto& test) {
    return test.by != "direction" && test.ratio() > 1;
  };
  if (std::ranges::none_of(all, fails_by_size))
    finding.candidates = {std::ranges::max(all, {}, &reports::ReplyTest::ratio).name};
  return finding;
}

reports::LogitDrift Scorecard::drift() const {
  reports::LogitDrift mean = drift_;
  mean.mean_kl /= static_cast<double>(mean.rows);
  return mean;
}

}  // namespace lockstep::replies
