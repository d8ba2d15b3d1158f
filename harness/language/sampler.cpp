#include "harness/language/sampler.hpp"

#include <map>

#include "model/precision.hpp"
#include "model/settings.hpp"

namespace lockstep {
namespace {

constexpr std::string_view reproduced_settings =
    "temperature do_sample top_k top_p min_p temperature_last rounds_logprobs logit_bias "
    "repetition_of_reply "
    "sequence_bias repetition_penalty repeat_penalty presence_penalty frequency_penalty "
    "repetition_context_size presence_context_size frequency_context_size repeat_last_n "
    "no_repeat_ngram_size bad_words_ids suppress_tokens begin_suppress_tokens allowed_token_ids "
    "min_new_tokens min_tokens min_length eos_token_id stop_token_ids ignore_eos";
// They say when to stop or what to return, or tune a sampler that another key switches on.
constexpr std::string_view harmless_settings =
    "seed max_tokens max_new_tokens max_completion_tokens max_length max_time n_predict n "
    "num_return_sequences stop stop_strings stream logprobs top_logprobs prompt_logprobs n_probs "
    "echo detokenize skip_special_tokens spaces_between_special_tokens include_stop_str_in_output "
    "bos_token_id pad_token_id use_cache transformers_version _from_model_config model user "
    "length_penalty mirostat_tau mirostat_eta xtc_threshold dynatemp_exponent dry_base "
    "dry_allowed_length dry_penalty_last_n dry_sequence_breakers";
constexpr std::string_view neutral_settings =
    "typical_p=1 tfs_z=1 epsilon_cutoff=0 eta_cutoff=0 top_n_sigma=-1 mirostat=0 xtc_probability=0 "
    "dry_multiplier=0 dynatemp_range=0 num_beams=1 best_of=1 guidance_scale=1 min_keep=0 "
    "min_keep=1 min_tokens_to_keep=1 encoder_repetition_penalty=1";

// One id, or a list of them.
std::vector<Token> ids_in(const Json& settings, const std::string& key) {
  if (has_field(settings, key) && !settings[key].is_array()) return {field<Token>(settings, key)};
  return field(settings, key, std::vector<Token>());
}

size_t count_in(const Json& settings, const std::string& key) {
  return static_cast<size_t>(std::max(field<int32_t>(settings, key, 0), 0));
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

bool ends_with(std::span<const Token> ids, std::span<const Token> end) {
  return end.size() <= ids.size() && std::ranges::equal(ids.last(end.size()), end);
}

void add_to(std::span<double> scores, Token id, double value) {
  if (id >= 0 && id < std::ssize(scores)) scores[static_cast<size_t>(id)] += value;
}

}  // namespace

Sampler::Sampler(std::string_view settings) : is_stated(!settings.empty()) {
  if (is_stated) concerning("'sampling'", [&] { read(settings); });
}

void Sampler::read(std::string_view settings) {
  const Json json = parse_json_object(settings);
  for (const std::string& key :
       unaccounted_settings(json, {reproduced_settings, harmless_settings, neutral_settings}))
    (json[key] == true ? opaque : unknown).push_back(key);

  temperature_ = field(json, "do_sample", true) ? field(json, "temperature", 1.0) : 0;
  top_k_ = count_in(json, "top_k");
  top_p_ = field(json, "top_p", 1.0);
  min_p_ = field(json, "min_p", 0.0);
  temperature_last_ = field(json, "temperature_last", false);
  rounds_logprobs_ = field(json, "rounds_logprobs", false);
  if (temperature_ < 0) throw Error("the temperature cannot be negative");
  if (top_p_ < 0 || top_p_ > 1 || min_p_ < 0 || min_p_ > 1)
    throw Error("top_p and min_p are shares, from 0 to 1");

  for (const std::string key : {"logit_bias", "sequence_bias"}) {
    const Json all = field(json, key, Json());
    for (const auto& [name, entry] : all.items()) {
      if (!all.is_object() && !(entry.is_array() && entry.size() == 2))
        throw Error("'{}' must give a bias for each id", key);
      const Json bias = all.is_object() ? Json{{"id", parse_count(name, "an id")}, {key, entry}}
                                        : Json{{"id", entry[0]}, {key, entry[1]}};
      biases_.push_back(
          {ids_in(bias, "id"), bias[key] == false ? -HUGE_VAL : field<double>(bias, key)});
    }
  }
  for (const auto& ids : field(json, "bad_words_ids", std::vector<std::vector<Token>>()))
    biases_.push_back({ids, -HUGE_VAL});
  for (const Token id : ids_in(json, "suppress_tokens")) biases_.push_back({{id}, -HUGE_VAL});
  std::erase_if(biases_, [](const Bias& bias) { return bias.ids.empty(); });

  // llama.cpp has one window for all three, where -1 is the whole context.
  std::optional<size_t> window;
  if (has_field(json, "repeat_last_n") || has_field(json, "repeat_penalty"))
    window = static_cast<size_t>(field<int32_t>(json, "repeat_last_n", 64));
  const auto penalty = [&](const std::string& kind, double neutral) {
    const size_t own = count_in(json, kind + "_context_size");
    return Penalty{field(json, kind + "_penalty", neutral), own > 0 ? own : window};
  };
  repetition_ = penalty("repetition", field(json, "repeat_penalty", 1.0));
  presence_ = penalty("presence", 0);
  frequency_ = penalty("frequency", 0);
  repetition_of_reply_ = field(json, "repetition_of_reply", false);
  if (!(repetition_.value > 0)) throw Error("a repetition penalty must be above 0");

  no_repeat_ = count_in(json, "no_repeat_ngram_size");
  allowed_ = ids_in(json, "allowed_token_ids");
  banned_at_first_ = ids_in(json, "begin_suppress_tokens");
  stop_ids_ = ids_in(json, "eos_token_id");
  std::ranges::copy(ids_in(json, "stop_token_ids"), std::back_inserter(stop_ids_));
  least_generated_ = std::max(count_in(json, "min_new_tokens"), count_in(json, "min_tokens"));
  least_length_ = count_in(json, "min_length");
  may_ban_stop_ids_ = field(json, "ignore_eos", false);
  bans_unknown_ids = !has_field(json, "eos_token_id") &&
                     (least_generated_ > 0 || least_length_ > 0 || may_ban_stop_ids_);
}

void Sampler::apply_biases(std::span<double> scores, const ChoiceContext& context) const {
  for (const auto& [ids, value] : biases_) {
    if (ends_with(context.ids, std::span(ids).first(ids.size() - 1)))
      add_to(scores, ids.back(), value);
  }
}

void Sampler::apply_penalties(std::span<double> scores, const ChoiceContext& context) const {
  // Calls change(score, times) for each id that counts.
  const auto apply = [&](const Penalty& penalty, size_t usual_window, const auto& change) {
    const size_t window = std::min(penalty.window.value_or(usual_window), context.ids.size());
    std::map<size_t, double> counts;
    for (const Token id : std::span(context.ids).last(window)) ++counts[static_cast<size_t>(id)];
    for (const auto& [id, times] : counts) {
      if (id < scores.size()) change(scores[id], times);
    }
  };
  const auto shrink = [&](double& score, double /*times*/) {
    score = score < 0 ? score * repetition_.value : score / repetition_.value;
  };
  if (!repetition_of_reply_) apply(repetition_, SIZE_MAX, shrink);
  apply(presence_, context.generated,
        [&](double& score, double /*times*/) { score -= presence_.value; });
  apply(frequency_, context.generated,
        [&](double& score, double times) { score -= times * frequency_.value; });
  if (repetition_of_reply_) apply(repetition_, context.generated, shrink);
}

void Sampler::apply_bans(std::span<double> scores, const ChoiceContext& context,
                         Token token) const {
  const auto ban = [&](Token id) { add_to(scores, id, -HUGE_VAL); };
  const std::span ids(context.ids);
  for (size_t first = 0; no_repeat_ > 0 && first + no_repeat_ <= ids.size(); ++first) {
    if (ends_with(ids, ids.subspan(first, no_repeat_ - 1))) ban(ids[first + no_repeat_ - 1]);
  }
  if (context.generated == 0) std::ranges::for_each(banned_at_first_, ban);
  for (Token id = 0; !allowed_.empty() && id < std::ssize(scores); ++id) {
    if (std::ranges::find(allowed_, id) == allowed_.end()) ban(id);
  }

  // With ignore_eos, llama.cpp bans the stop ids, and vLLM only goes on after them.
  const bool must_go_on = context.generated < least_generated_ || ids.size() < least_length_;
  if (!must_go_on && !may_ban_stop_ids_) return;
  for (const Token id : stop_ids_) {
    if (must_go_on || id != token) ban(id);
  }
  constexpr size_t most_stop_ids = 4;
  for (size_t i = 0; bans_unknown_ids && i < most_stop_ids; ++i) {
    const auto top = static_cast<Token>(std::ranges::max_element(scores) - scores.begin());
    if (top != token) ban(top);
  }
}

Allowance Sampler::allows(Token token, std::vector<double> logits,
                          const ChoiceContext& context) const {
  std::vector<double> scores = logits;
  if (!repetition_of_reply_) apply_biases(scores, context);
  apply_penalties(scores, context);
  if (repetition_of_reply_) apply_biases(scores, context);
  apply_bans(scores, context, token);
  const auto top = static_cast<size_t>(std::ranges::max_element(scores) - scores.begin());
  Allowance allowance{"it is not in the vocabulary"};
  if (const auto own = static_cast<size_t>(token); own < scores.size()) {
    const bool is_exact = scores[top] == logits[top] && scores[own] == logits[own];
    allowance = after_cuts(token, scores, roundoff_of(logits), is_exact);
  }
  allowance.likeliest = static_cast<Token>(top);
  return allowance;
}

Allowance Sampler::after_cuts(Token token, std::span<const double> scores, double roundoff,
                              bool is_exact) const {
  const double top = std::ranges::max(scores);
  const double own = scores[static_cast<size_t>(token)];
  if (own == top || !std::isfinite(top)) return {};  // replay reports the second
  if (own == -HUGE_VAL) return {"it is banned"};
  const double slack_of_score = 4 * roundoff * std::max(std::abs(top), std::abs(own));
  const double slack_of_logprob = rounds_logprobs_ ? 4 * roundoff * (log_sum_exp(scores) - own) : 0;
  if (temperature_ == 0) {
    const bool ties = own + slack_of_logprob + (is_exact ? 0 : slack_of_score) >= top;
    return {ties ? "" : "the sampler is greedy"};
  }

  const double slack = slack_of_score + slack_of_logprob;
  const double raised = own + slack;
  // The shares of the scores above its own and of the rest, among those from `least` up.
  const auto shares = [&](double temperature, double least) {
    double above = 0;
    double rest = 0;
    for (const double score : scores) {
      if (score >= least) (score > raised ? above : rest) += std::exp((score - top) / temperature);
    }
    return std::pair(above / (above + rest), rest / (above + rest));
  };
  const auto ahead = static_cast<size_t>(
      std::ranges::count_if(scores, [&](double score) { return score > raised; }));
  if (top_k_ > 0 && ahead >= top_k_)
    return {fmt::format("{} ids are likelier, and top_k is {}", ahead, top_k_)};
  const double at_cuts = temperature_last_ ? 1 : temperature_;
  if (const double above = shares(at_cuts, -HUGE_VAL).first;
      ahead > 0 && above > top_p_ + 4 * roundoff)
    return {
        fmt::format("likelier ids have {:.4g} of the probability, and top_p is {}", above, top_p_)};
  if (const double share = std::exp((raised - top) / at_cuts); share * (1 + 4 * roundoff) < min_p_)
    return {
        fmt::format("it is {:.3g} times as likely as the first, and min_p is {}", share, min_p_)};

  // A cut takes the least likely ids away, so leaving one out here only raises the chance.
  double least = top + at_cuts * std::log(min_p_);
  if (top_k_ > 0 && top_k_ < scores.size()) {
    std::vector<double> best(top_k_);
    std::ranges::partial_sort_copy(scores, best, std::greater());
    least = std::max(least, best.back());
  }
  return {"", shares(temperature_, std::min(least - slack, own)).second};
}

double log_sum_exp(std::span<const double> logits) {
  const double highest = std::ranges::max(logits);
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - highest);
  return highest + std::log(total);
}

}  // namespace lockstep
