#include "harness/faults/injection.hpp"

#include <cmath>

#include "engine/model/named.hpp"
#include "engine/model/text.hpp"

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
  if (!fault.default_value) throw Error("{} takes no value", fault.name);
  const double value = parse_real(text, "the value");
  if (fault.counts && (value != std::round(value) || std::abs(value) > largest_count)) {
    throw Error("the value must be a whole number of at most {}", largest_count);
  }
  if (fault.name == "cache-overread" && value < 0) throw Error("the value cannot be negative");
  if (fault.misfeed != nullptr && value < 1) throw Error("the position must be 1 or more");
  return value;
}

void parse_place(std::string_view text, const ModelConfig& config, Injection& injection) {
  if (injection.fault->misfeed != nullptr)
    throw Error("{} belongs to no layer", injection.fault->name);
  if (const auto site = take_after(':', text)) {
    if (injection.fault->sites.empty()) throw Error("{} takes no site", injection.fault->name);
    injection.site = parse_site_kind(*site);
    if (std::ranges::count(injection.fault->sites, *injection.site) == 0) {
      std::vector<SiteInfo> allowed;
      for (const SiteKind kind : injection.fault->sites) allowed.push_back(info(kind));
      throw Error("{} can be planted only at {}", injection.fault->name, list_names(allowed));
    }
  }
  if (text.empty() || text == "all") return;
  const size_t layer = parse_count(text, "layer");
  if (layer >= config.layers) throw Error("the model's last layer is {}", config.layers - 1);
  injection.layer = static_cast<int>(layer);
}

class FaultyBackend final : public engine::ForwardingBackend {
 public:
  FaultyBackend(std::unique_ptr<engine::Backend> inner, const std::vector<Injection>& injections)
      : ForwardingBackend(std::move(inner)) {
    for (const Injection& injection : injections) {
      planted_.push_back({injection, {}});
      planted_.back().planting.value = injection.value;
    }
  }

  void run(Site site, const engine::Op& op) override {
    engine::Op changed = op;
    auto* attention = std::get_if<engine::Attention>(&changed);
    if (attention == nullptr) {
      plant(changed, site, [&](const Injection& one) { return reaches(one, site.kind); });
      return ForwardingBackend::run(site, changed);
    }
    // A fault planted at attn_context spares the recorded scores and probabilities, as a fault in a
    // fused kernel would.
    const auto spares_weights = [](const Injection& one) {
      return one.site == SiteKind::AttnContext;
    };
    plant(changed, site, [&](const Injection& one) {
      return !spares_weights(one) && one.site != SiteKind::Logits;
    });
    ForwardingBackend::run(site, changed);
    attention->scores = attention->probs = {};
    if (plant(changed, site, spares_weights)) ForwardingBackend::run(site, changed);
  }

 private:
  struct Planted {
    Injection injection;
    Planting planting;
  };

  static bool reaches(const Injection& injection, SiteKind kind) {
    if (injection.site) return injection.site == kind;
    return !injection.fault->first_site_only || injection.fault->sites.front() == kind;
  }

  template <typename Chosen>
  bool plant(engine::Op& op, Site site, const Chosen& chosen) {
    bool any = false;
    for (auto& [injection, planting] : planted_) {
      if (injection.layer.value_or(site.layer) != site.layer || !chosen(injection)) continue;
      injection.fault->plant(op, planting);
      any = true;
    }
    return any;
  }

  std::vector<Planted> planted_;
};

}  // namespace

size_t Injection::spare_slots(size_t rows) const {
  if (needs_reset()) return rows;
  return fault->name == "cache-overread" ? static_cast<size_t>(value) : 0;
}

Injection parse_injection(std::string_view text, const ModelConfig& config) {
  return concerning(fmt::format("--inject {}", text), [&] {
    Injection injection;
    injection.text = text;
    std::string_view name = text;
    const auto place = take_after('@', name);
    const auto value = take_after('=', name);
    injection.fault = &require_named(fault_table(), name, "fault");
    injection.value =
        value ? parse_value(*injection.fault, *value) : injection.fault->default_value.value_or(0);
    if (place) parse_place(*place, config, injection);
    return injection;
  });
}

std::unique_ptr<engine::Backend> with_faults(std::unique_ptr<engine::Backend> inner,
                                             const std::vector<Injection>& injections) {
  if (injections.empty()) return inner;
  return std::make_unique<FaultyBackend>(std::move(inner), injections);
}

}  // namespace lockstep
