#include "harness/inject/injection.hpp"

#include <cmath>
#include <deque>
#include <utility>

#include "base/named.hpp"
#include "base/text.hpp"
#include "reference/families/decoder.hpp"

namespace lockstep {
namespace {

// Takes what follows `separator` off the end of `text`.
std::optional<std::string_view> take_after(char separator, std::string_view& text) {
  const size_t at = text.find(separator);
  if (at == std::string_view::npos) return std::nullopt;
  const std::string_view rest = text.substr(at + 1);
  text = text.substr(0, at);
  return rest;
}

double parse_value(const Fault& fault, std::string_view text) {
  constexpr double largest_count = 1 << 16;
  if (!fault.parameter) throw Error("{} takes no value", fault.name);
  const Parameter& parameter = *fault.parameter;
  if (parameter.kind == Parameter::Kind::Choice) {
    const auto choice = std::ranges::find(parameter.choices, text);
    if (choice == parameter.choices.end())
      throw Error("the {} must be one of {}", parameter.name, fmt::join(parameter.choices, ", "));
    return static_cast<double>(choice - parameter.choices.begin());
  }
  const double value = parse_real(text, "the value");
  if (parameter.kind == Parameter::Kind::Count &&
      (value != std::round(value) || std::abs(value) > largest_count)) {
    throw Error("the value must be a whole number of at most {}", largest_count);
  }
  if (value < parameter.lowest)
    throw Error("the {} must be {} or more", parameter.name, parameter.lowest);
  return value;
}

void parse_place(std::string_view text, const ModelConfig& config, Injection& injection) {
  if (injection.fault->sites.empty()) throw Error("{} belongs to no layer", injection.fault->name);
  if (const auto site = take_after(':', text)) {
    injection.site = parse_site_kind(*site);
    if (std::ranges::count(injection.fault->sites, *injection.site) == 0) {
      std::vector<SiteInfo> allowed(injection.fault->sites.size());
      std::ranges::transform(injection.fault->sites, allowed.begin(),
                             [](SiteKind kind) { return info(kind); });
      throw Error("{} can be planted only at {}", injection.fault->name, list_names(allowed));
    }
  }
  if (text.empty() || text == "all") return;
  const size_t layer = parse_count(text, "layer");
  if (layer >= config.layers) throw Error("the model's last layer is {}", config.layers - 1);
  injection.layer = static_cast<int>(layer);
}

bool is_in_attention(SiteName name) {
  return name >= SiteKind::AttnScores && name <= SiteKind::AttnContext;
}

class FaultyBackend final : public engine::ForwardingBackend {
 public:
  FaultyBackend(std::unique_ptr<engine::Backend> inner, const std::vector<Injection>& injections,
                const Model& model, Precision precision)
      : ForwardingBackend(std::move(inner)), graph_(reference::build_graph(model)) {
    for (const Injection& injection : injections) {
      if (injection.planter->plant == nullptr) continue;
      planted_.push_back({injection, {model, graph_, this->inner(), precision, injection.value}});
    }
  }

  void run(Site site, const engine::Op& op) override {
    if (site.name == SiteKind::AttnNorm || site.name == SiteKind::FfnNorm)
      normed_ = std::get<engine::RmsNorm>(op).out;
    engine::Op changed = op;
    auto* attention = std::get_if<engine::Attention>(&changed);
    // A fault planted at attn_context spares the recorded scores and probabilities, as a fault in a
    // fused kernel would.
    const auto spares_weights = [&](const Injection& one) {
      return attention != nullptr && one.site == SiteKind::AttnContext;
    };
    plant(changed, site, [&](const Injection& one) { return !spares_weights(one); });
    finish(site, changed);
    if (attention == nullptr) return;
    attention->scores = attention->probs = {};
    if (plant(changed, site, spares_weights)) finish(site, changed);
  }

 private:
  struct Planted {
    Injection injection;
    Planting planting;
  };

  static bool reaches(const Injection& injection, Site site, bool is_attention) {
    if (injection.layer.value_or(site.layer) != site.layer) return false;
    // Keys are stored for attn_scores and values for attn_context, and one op computes all three.
    const bool whole_attention = !injection.site || is_attention;
    if (!injection.site && !injection.planter->first_site_only) return true;
    const SiteKind wanted = injection.site.value_or(injection.fault->sites.front());
    return wanted == site.name ||
           (whole_attention && is_in_attention(wanted) && is_in_attention(site.name));
  }

  template <typename Chosen>
  bool plant(engine::Op& op, Site site, const Chosen& chosen) {
    bool any = false;
    for (auto& [injection, planting] : planted_) {
      if (!reaches(injection, site, std::holds_alternative<engine::Attention>(op)) ||
          !chosen(injection))
        continue;
      planting.site = site;
      planting.normed = normed_;
      injection.planter->plant(op, planting);
      any = true;
    }
    return any;
  }

  void finish(Site site, const engine::Op& op) {
    ForwardingBackend::run(site, op);
    for (Planted& one : planted_) {
      if (const auto task = std::exchange(one.planting.afterwards, nullptr)) task();
    }
  }

  reference::Graph graph_;
  std::deque<Planted> planted_;
  engine::Rows normed_;
};

}  // namespace

size_t Injection::spare_slots(size_t rows) const {
  if (planter->needs == Needs::Reset) return rows;
  return planter->needs == Needs::SpareSlots ? static_cast<size_t>(value) : 0;
}

bool any_needs(const std::vector<Injection>& injections, Needs what) {
  return std::ranges::any_of(injections,
                             [&](const Injection& one) { return one.planter->needs == what; });
}

Injection parse_injection(std::string_view text, const ModelConfig& config) {
  return concerning(fmt::format("--inject {}", text), [&] {
    Injection injection;
    injection.text = text;
    std::string_view name = text;
    const auto place = take_after('@', name);
    const auto value = take_after('=', name);
    injection.fault = &fault_named(name);
    injection.planter = find_planter(name);
    if (injection.planter == nullptr)
      throw Error(
          "this fault can be named but not planted, as no backend has the code that it would be "
          "in");
    if (injection.fault->parameter)
      injection.value = injection.fault->parameter->usual.value_or(NAN);
    if (value) injection.value = parse_value(*injection.fault, *value);
    if (place) parse_place(*place, config, injection);
    return injection;
  });
}

std::unique_ptr<engine::Backend> with_faults(std::unique_ptr<engine::Backend> inner,
                                             const std::vector<Injection>& injections,
                                             const Model& model, Precision precision) {
  if (injections.empty()) return inner;
  return std::make_unique<FaultyBackend>(std::move(inner), injections, model, precision);
}

}  // namespace lockstep
