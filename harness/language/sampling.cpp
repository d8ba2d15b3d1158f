#include "harness/language/sampling.hpp"

#include "base/json_file.hpp"
#include "harness/findings/tally.hpp"
#include "harness/language/sampler.hpp"

namespace lockstep {
namespace {

using Kind = WrongSample::Kind;

// Of a whole trace from a correct sampler.
constexpr double false_alarm_rate = 1e-6;
constexpr const char* the_choice = "the choice";

// One reply: all the ids that the user received, by the rows that they were chosen from.
struct Generation {
  std::vector<std::optional<size_t>> rows;  // none if the trace lacks that row
  Sampler sampler;
  std::vector<Token> prompt;  // as the user sent it, if that is stated
};

std::vector<Generation> read_generations(const Trace& trace) {
  if (trace.info.generations.empty()) return {};
  const std::vector<RowInfo>& rows = trace.timeline.rows();
  return concerning("'generations'", [&] {
    std::vector<Generation> all;
    for (const Json& one :
         field<std::vector<Json>>(parse_as_field("all", trace.info.generations), "all")) {
      all.push_back(
          {{},
           Sampler(has_field(one, "sampling") ? one["sampling"].dump() : trace.info.sampling),
           field(one, "prompt", std::vector<Token>())});
      for (const auto& place : field<std::vector<std::vector<int32_t>>>(one, "rows")) {
        if (place.size() != 2) throw Error("a row is a step and its place in that step");
        const auto step = std::ranges::equal_range(rows, place[0], {}, &RowInfo::step);
        const auto row = static_cast<size_t>(step.begin() - rows.begin() + place[1]);
        all.back().rows.push_back(place[1] >= 0 && place[1] < std::ssize(step) ? std::optional(row)
                                                                               : std::nullopt);
      }
    }
    return all;
  });
}

// By row.
std::map<size_t, Token> choices_of(const Trace& trace) {
  std::map<size_t, Token> choices;
  for (const Sample& sample : trace.samples) choices[sample.row] = sample.token;
  return choices;
}

// The rows whose sequence goes on with a step of one row. Where replies are listed, a fork of one
// row is only the end of a prompt whose start was cached.
std::vector<bool> before_decoding(const Trace& trace) {
  const Timeline& timeline = trace.timeline;
  std::map<std::pair<int32_t, int32_t>, size_t> sizes;
  for (const RowInfo& row : timeline.rows()) ++sizes[{row.step, row.sequence}];
  std::vector<bool> marks(timeline.size());
  for (size_t row = 0; row < timeline.size(); ++row) {
    const auto previous = timeline.previous(row);
    if (!previous || sizes[{timeline[row].step, timeline[row].sequence}] > 1) continue;
    if (trace.info.generations.empty() || timeline[*previous].sequence == timeline[row].sequence)
      marks[*previous] = true;
  }
  return marks;
}

// Fisher's method: a bound on the chance that a correct sampler makes `count` choices whose
// logarithms of chances sum to so little.
double chance_of_all(double log_chances, size_t count) {
  const double mean = -log_chances / static_cast<double>(count);
  return mean > 1 ? std::exp(static_cast<double>(count) * (1 - mean + std::log(mean))) : 1;
}

class ChoiceJudge {
 public:
  ChoiceJudge(const Trace& trace, size_t vocab, Ledger& ledger)
      : trace_(trace),
        timeline_(trace.timeline),
        vocab_(vocab),
        ledger_(ledger),
        usual_(trace.info.sampling),
        generations_(read_generations(trace)),
        choices_(choices_of(trace)),
        embedded_(trace.embedded_rows()) {}

  std::optional<WrongSample> run() {
    open_entries();
    std::optional<WrongSample> unfed = find_unfed();
    // Without a sampler, the engine may have been told what to feed.
    if (unfed && !usual_.is_stated) {
      unfed.reset();
      ledger_.trust("the ids that were fed in place of those chosen");
    }
    for (const Sample& sample : trace_.samples) {
      if (unfed && timeline_[sample.row].step >= unfed->finding.step) break;
      if (usual_.is_stated && sample.token == nothing_chosen) continue;
      if (auto wrong = judge(sample)) return wrong;
    }
    return unfed;
  }

 private:
  struct PlaceInReply {
    const Generation* generation;
    size_t index;
  };

  std::optional<Token> choice_at(std::optional<size_t> row) const {
    const auto found = choices_.find(row.value_or(SIZE_MAX));
    if (found == choices_.end() || (found->second == nothing_chosen && usual_.is_stated)) return {};
    return found->second;
  }

  bool was_chosen(size_t row) const {
    return choice_at(timeline_.previous(row)) == timeline_[row].token;
  }

  void open_entries() {
    const RowSet made =
        RowSet::where(timeline_.size(), [&](size_t row) { return choice_at(row).has_value(); });
    ledger_.owe(the_choice, made);
    for (const Generation& generation : generations_) {
      if (generation.rows.empty()) trust_sampler(generation.sampler);
      for (size_t index = 0; index < generation.rows.size(); ++index) {
        if (const auto row = generation.rows[index]; row && choice_at(row)) {
          places_.try_emplace(*row, PlaceInReply{&generation, index});
        } else {
          ledger_.leave_gap(fmt::format("it lacks id {} of a reply that meta.json lists", index));
        }
      }
    }
    if (!generations_.empty()) return;
    const std::vector<bool> decodes = before_decoding(trace_);
    const RowSet unrecorded = RowSet::where(timeline_.size(), [&](size_t row) {
      const bool may_choose = decodes[row] || timeline_.is_last(row);
      return !choices_.contains(row) &&
             (usual_.is_stated ? may_choose : decodes[row] && was_chosen(row));
    });
    if (!unrecorded.empty() || (usual_.is_stated && made.empty())) trust_sampler(usual_);
  }

  void trust_sampler(const Sampler& sampler) {
    ledger_.trust(sampler.opaque.empty()
                      ? "the sampler, where its choices are not recorded"
                      : fmt::format("the sampler ({})", fmt::join(sampler.opaque, ", ")));
  }

  WrongSample wrong_id_after(size_t row, Token expected, Token actual, Kind kind,
                             std::string reason) const {
    reports::Finding finding = finding_at({sites::tokens}, timeline_, row, "exact");
    ++finding.position;
    finding.token = actual;
    finding.expected = expected;
    finding.actual = actual;
    finding.ratio = reports::infinite_ratio;
    finding.wrong_rows = 1;
    finding.rows = trace_.samples.size();
    return {finding, row, kind, std::move(reason)};
  }

  // `step` went on from `fed`, where the choice at `row` was due.
  WrongSample not_fed(size_t row, Token fed, int32_t step) const {
    const Token chosen = choices_.at(row);
    WrongSample wrong =
        wrong_id_after(row, chosen, fed, Kind::NotFed,
                       fmt::format("step {} chose id {}, and step {} went on from id {}",
                                   timeline_[row].step, chosen, step, fed));
    wrong.finding.step = step;
    return wrong;
  }

  // Outside a generation, a choice binds the first later step that goes on from its row. A row of
  // the same step is a draft or part of a prompt, but a draft binds once a later step builds on it.
  std::optional<WrongSample> find_unfed() const {
    std::vector<bool> is_fed(timeline_.size());
    std::vector<bool> follows_a_choice(timeline_.size());           // its step began by feeding one
    std::vector<std::optional<size_t>> rejected(timeline_.size());  // the first draft up to it
    for (size_t row = 0; row < timeline_.size(); ++row) {
      const auto previous = timeline_.previous(row);
      if (!previous || timeline_[*previous].sequence != timeline_[row].sequence ||
          places_.contains(*previous))
        continue;
      const bool is_amiss = choice_at(previous) && !was_chosen(row) && !is_fed[*previous];
      is_fed[*previous] = is_fed[*previous] || was_chosen(row);
      if (timeline_[*previous].step == timeline_[row].step) {
        follows_a_choice[row] = follows_a_choice[*previous];
        rejected[row] = rejected[*previous];
        if (is_amiss && follows_a_choice[row] && !rejected[row]) rejected[row] = row;
      } else if (rejected[*previous] || is_amiss) {
        const size_t wrong = rejected[*previous].value_or(row);
        return not_fed(timeline_.previous(wrong).value(), timeline_[wrong].token,
                       timeline_[row].step);
      } else {
        follows_a_choice[row] = was_chosen(row);
      }
    }
    return std::nullopt;
  }

  // Each id of a reply must come from the row that has seen the ids before it, and no others.
  std::optional<WrongSample> find_break_in_path(size_t before, size_t row) const {
    if (timeline_.previous(row) == before && was_chosen(row)) return std::nullopt;
    std::vector<Token> due = ids_up_to(before);
    due.push_back(choices_.at(before));
    const std::vector<Token> seen = ids_up_to(row);
    if (seen == due) return std::nullopt;
    WrongSample wrong =
        not_fed(before, seen[std::min(due.size(), seen.size()) - 1], timeline_[row].step);
    if (seen.size() != due.size()) {
      wrong.reason = fmt::format(
          "the user had {} ids when step {} chose the next, from a row that had seen {}",
          due.size(), timeline_[row].step, seen.size());
    }
    return wrong;
  }

  // The first id of a reply must come from the row that has seen its prompt, and nothing else.
  std::optional<WrongSample> find_break_in_prompt(std::span<const Token> prompt, size_t row) const {
    const std::vector<Token> seen = ids_up_to(row);
    if (prompt.empty() || std::ranges::equal(prompt, seen)) return std::nullopt;
    const auto place = static_cast<size_t>(std::ranges::mismatch(seen, prompt).in1 - seen.begin());
    const auto id_in = [&](std::span<const Token> ids) {
      return place < ids.size() ? ids[place] : nothing_chosen;
    };
    WrongSample wrong = wrong_id_after(
        timeline_.history(row)[std::min(place, seen.size() - 1)], id_in(prompt), id_in(seen),
        Kind::NotFed,
        fmt::format("the prompt has {} ids and {} were fed, which differ from position {} on",
                    prompt.size(), seen.size(), place));
    wrong.finding.position = static_cast<int32_t>(place);
    return wrong;
  }

  // An embedding that was fed has no id.
  std::vector<Token> ids_up_to(size_t row) const {
    std::vector<Token> ids;
    for (const size_t one : timeline_.history(row))
      ids.push_back(embedded_.contains(one) ? nothing_chosen : timeline_[one].token);
    return ids;
  }

  std::optional<WrongSample> judge(const Sample& sample) {
    const auto place = places_.find(sample.row);
    size_t generated = 0;
    if (place == places_.end()) {
      for (size_t row = sample.row; was_chosen(row); row = timeline_.previous(row).value())
        ++generated;
    } else if (generated = place->second.index; generated > 0) {
      const auto before = place->second.generation->rows[generated - 1];
      auto wrong =
          before && choice_at(before) ? find_break_in_path(*before, sample.row) : std::nullopt;
      if (wrong) return wrong;
    } else if (auto wrong = find_break_in_prompt(place->second.generation->prompt, sample.row)) {
      return wrong;
    }
    const Sampler& sampler = place == places_.end() ? usual_ : place->second.generation->sampler;
    auto scores = scores_to_judge(sample, sampler);
    if (!scores) return std::nullopt;
    scores->resize(std::min(scores->size(), vocab_));
    ledger_.judged(the_choice, RowSet({sample.row, sample.row + 1}));
    const Allowance allowance =
        sampler.allows(sample.token, std::move(*scores), {ids_up_to(sample.row), generated});
    const std::string reason =
        allowance.why_not.empty() ? why_too_unlikely(allowance.chance) : allowance.why_not;
    if (reason.empty()) return std::nullopt;
    return wrong_id_after(sample.row, allowance.likeliest, sample.token,
                          sampler.is_stated ? Kind::Impossible : Kind::NotOnTop, reason);
  }

  // None if the choice cannot be judged, and then its entry is settled here.
  std::optional<std::vector<double>> scores_to_judge(const Sample& sample, const Sampler& sampler) {
    const RowSet own({sample.row, sample.row + 1});
    if (sampler.bans_unknown_ids) ledger_.trust("which stop ids the sampler holds back");
    if (sample.scores) {
      std::vector<std::string> names = sampler.opaque;
      names.insert(names.end(), sampler.unknown.begin(), sampler.unknown.end());
      ledger_.trust(fmt::format("the scores from {}",
                                names.empty() ? "a logits processor" : first_few(names)));
      return sample.scores();
    }
    if (!sampler.unknown.empty()) {
      ledger_.leave_gap(
          the_choice, own,
          fmt::format(
              "the sampler's setting '{}' is not reproduced, and its scores are not recorded",
              sampler.unknown.front()));
    } else if (!sampler.opaque.empty()) {
      ledger_.trust(the_choice, own,
                    fmt::format("the sampler ({})", fmt::join(sampler.opaque, ", ")));
    } else if (!trace_.rows_of({sites::logits}).contains(own)) {
      ledger_.trust(the_choice, own, "the choices that have no logits");
    } else {
      return trace_.read({sites::logits}, own.runs().front()).values;
    }
    return std::nullopt;
  }

  // By itself, or together with the choices before it.
  std::string why_too_unlikely(double chance) {
    const double least = false_alarm_rate / static_cast<double>(trace_.samples.size());
    if (chance < least)
      return fmt::format("it and all less likely ids together have a probability of {:.2g}",
                         chance);
    log_chances_ += std::log(chance);
    const double of_all = chance_of_all(log_chances_, ++judged_);
    if (of_all >= least) return "";
    return fmt::format(
        "the {} choices up to it are so unlikely that their probability is below {:.2g}", judged_,
        of_all);
  }

  const Trace& trace_;
  const Timeline& timeline_;
  size_t vocab_;
  Ledger& ledger_;
  Sampler usual_;
  std::vector<Generation> generations_;
  std::map<size_t, Token> choices_;
  RowSet embedded_;
  std::map<size_t, PlaceInReply> places_;  // by row
  double log_chances_ = 0;
  size_t judged_ = 0;
};

}  // namespace

RowSet rows_chosen_from(const Trace& trace) {
  const std::map<size_t, Token> choices = choices_of(trace);
  const std::vector<bool> decodes = before_decoding(trace);
  const RowSet rows = RowSet::where(trace.timeline.size(), [&](size_t row) {
    const auto choice = choices.find(row);
    return choice != choices.end() ? choice->second != nothing_chosen
                                   : decodes[row] || trace.timeline.is_last(row);
  });
  return rows.without(trace.unrecorded_rows());
}

std::optional<WrongSample> find_wrong_sample(const Trace& trace, size_t vocab, Ledger& ledger) {
  return ChoiceJudge(trace, vocab, ledger).run();
}

}  // namespace lockstep
