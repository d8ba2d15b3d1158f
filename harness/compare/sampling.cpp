#include "harness/compare/sampling.hpp"

#include "engine/model/json_file.hpp"
#include "engine/precision.hpp"
#include "harness/findings/tally.hpp"

namespace lockstep {
namespace {

// Of a whole trace from a correct sampler.
constexpr double false_alarm_rate = 1e-6;

struct SamplerSettings {
  double temperature = 0;
  size_t top_k = 0;  // none
  double top_p = 1;
  double min_p = 0;
  bool temperature_last = false;    // the cuts see the logits as they are, as in llama.cpp
  std::vector<std::string> others;  // which change the scores in ways that are not reproduced
};

SamplerSettings read_sampler(std::string_view text) {
  if (text.empty()) return {};
  return concerning("'sampling'", [&] {
    Json json = parse_json_object(text);
    SamplerSettings settings{field(json, "temperature", 1.0),
                             static_cast<size_t>(std::max(field<int32_t>(json, "top_k", 0), 0)),
                             field(json, "top_p", 1.0),
                             field(json, "min_p", 0.0),
                             field(json, "temperature_last", false),
                             {}};
    if (settings.temperature < 0) throw Error("the temperature cannot be negative");
    if (settings.top_p < 0 || settings.top_p > 1 || settings.min_p < 0 || settings.min_p > 1)
      throw Error("top_p and min_p are shares, from 0 to 1");
    for (const char* key : {"temperature", "top_k", "top_p", "min_p", "temperature_last", "seed"})
      json.erase(key);
    for (const auto& [key, value] : json.items()) settings.others.push_back(key);
    return settings;
  });
}

// A sampler may go on in the 16 bits that its logits came in.
double roundoff_of(std::span<const double> logits) {
  for (const Precision type : {Precision::Bf16, Precision::F16}) {
    if (std::ranges::all_of(logits, [&](double logit) {
          return round_to(type, static_cast<float>(logit)) == logit;
        }))
      return info(type).roundoff;
  }
  return 0x1p-20;  // an f32 sum over a whole vocabulary
}

// Why the settings do not allow an id, or nothing. `least_chance` is that of a correct sampler's
// choosing an id as unlikely.
std::string why_impossible(std::span<const double> logits, Token token,
                           const SamplerSettings& settings, double least_chance) {
  if (token < 0 || token >= std::ssize(logits)) return "it is not in the vocabulary";
  const double top = std::ranges::max(logits);
  const double own = logits[static_cast<size_t>(token)];
  // Any of several equal logits will do.
  if (own == top) return "";
  if (settings.temperature == 0) return "the sampler is greedy";
  if (!std::isfinite(top)) return "";  // which replay reports

  const double u = roundoff_of(logits);
  const double raised =
      own + 4 * u * std::max(std::abs(top), std::isfinite(own) ? std::abs(own) : 0);
  const auto share_above = [&](double temperature) {
    double above = 0;
    double rest = 0;
    for (const double logit : logits)
      (logit > raised ? above : rest) += std::exp((logit - top) / temperature);
    return std::pair(above / (above + rest), rest / (above + rest));
  };
  const auto ahead = static_cast<size_t>(
      std::ranges::count_if(logits, [&](double logit) { return logit > raised; }));
  if (settings.top_k > 0 && ahead >= settings.top_k)
    return fmt::format("{} ids are likelier, and top_k is {}", ahead, settings.top_k);
  const double at_cuts = settings.temperature_last ? 1 : settings.temperature;
  if (const double above = share_above(at_cuts).first; ahead > 0 && above > settings.top_p + 4 * u)
    return fmt::format("likelier ids have {:.4g} of the probability, and top_p is {}", above,
                       settings.top_p);
  if (const double share = std::exp((raised - top) / at_cuts); share * (1 + 4 * u) < settings.min_p)
    return fmt::format("it is {:.3g} times as likely as the first, and min_p is {}", share,
                       settings.min_p);
  // A cut takes the least likely ids away, which only lowers this chance.
  if (const double chance = share_above(settings.temperature).second; chance < least_chance)
    return fmt::format("it and all less likely ids together have a probability of {:.2g}", chance);
  return "";
}

reports::Finding wrong_id_after(const Trace& trace, size_t row, double expected, Token actual) {
  reports::Finding finding = finding_at({sites::tokens}, trace.timeline, row, "exact");
  ++finding.position;
  finding.token = actual;
  finding.expected = expected;
  finding.actual = actual;
  finding.ratio = reports::infinite_ratio;
  finding.wrong_rows = 1;
  finding.rows = trace.samples.size();
  return finding;
}

// By row, the first that goes on from it in its own sequence.
std::map<size_t, size_t> next_rows_of(const Timeline& timeline) {
  std::map<size_t, size_t> next;
  for (size_t row = 0; row < timeline.size(); ++row) {
    const auto previous = timeline.previous(row);
    if (previous && timeline[*previous].sequence == timeline[row].sequence)
      next.try_emplace(*previous, row);
  }
  return next;
}

}  // namespace

std::optional<WrongSample> find_wrong_sample(const Trace& trace, size_t vocab,
                                             std::vector<std::string>& notes) {
  using Kind = WrongSample::Kind;
  const bool has_settings = !trace.info.sampling.empty();
  const SamplerSettings settings = read_sampler(trace.info.sampling);
  if (!settings.others.empty()) {
    notes.push_back(fmt::format("sampling was not judged, as these change the scores: {}",
                                fmt::join(settings.others, ", ")));
  }
  const Timeline& timeline = trace.timeline;
  const auto next_rows = has_settings ? next_rows_of(timeline) : std::map<size_t, size_t>();
  const Site site{sites::logits};
  const RowSet held = trace.rows_of(site);
  size_t unchecked = 0;
  for (const auto& [row, token] : trace.samples) {
    if (has_settings && token == -1) continue;  // the sequence chose nothing in this step
    unchecked += held.contains(row) ? 0 : 1;
    if (held.contains(row) && settings.others.empty()) {
      std::vector<double> logits = trace.read(site, {row, row + 1}).values;
      logits.resize(std::min(logits.size(), vocab));
      const std::string reason = why_impossible(
          logits, token, settings, false_alarm_rate / static_cast<double>(trace.samples.size()));
      const auto top = std::ranges::max_element(logits) - logits.begin();
      if (!reason.empty()) {
        notes.push_back(fmt::format("step {} sampled id {}, but its own logits put id {} on top",
                                    timeline[row].step, token, top));
        return WrongSample{wrong_id_after(trace, row, static_cast<double>(top), token), row,
                           has_settings ? Kind::Impossible : Kind::NotOnTop, reason};
      }
    }
    // A row that follows in the same step is a draft, or part of a prompt.
    const auto next = next_rows.find(row);
    if (next == next_rows.end() || timeline[next->second].step == timeline[row].step ||
        timeline[next->second].token == token)
      continue;
    const RowInfo& fed = timeline[next->second];
    WrongSample wrong{wrong_id_after(trace, row, token, fed.token), row, Kind::NotFed,
                      fmt::format("step {} chose id {}, and step {} was fed id {}",
                                  timeline[row].step, token, fed.step, fed.token)};
    wrong.finding.step = fed.step;
    return wrong;
  }
  if (unchecked > 0)
    notes.push_back(
        fmt::format("sampled ids that have no logits to be checked against: {}", unchecked));
  return std::nullopt;
}

}  // namespace lockstep
