#include "harness/judge/options.hpp"

#include <cmath>

#include "base/error.hpp"

namespace lockstep {
namespace {

// The coarsest type that holds every value of the sites that an engine computes itself. The
// embedding is as coarse as the weights, and many engines give logits in f32.
Precision infer_precision(const Trace& trace) {
  std::vector candidates = {Precision::Bf16, Precision::F16};
  bool has_evidence = false;
  for (const auto& [site, stored] : trace.sites) {
    if (site.name == SiteKind::Embed || site.layout() == SiteLayout::Keys) continue;
    if (site.name == SiteKind::Logits && has_evidence) continue;
    for (const RowRange part : stored.rows.parts(stored.shape.cols())) {
      for (const double value : trace.read(site, part).values) {
        if (value == 0 || !std::isfinite(value)) continue;
        has_evidence = true;
        std::erase_if(candidates, [&](Precision type) {
          return round_to(type, static_cast<float>(value)) != value;
        });
        if (candidates.empty()) return Precision::F32;
      }
    }
  }
  return has_evidence ? candidates.front() : Precision::F32;
}

}  // namespace

ResolvedNumerics resolve_numerics(const Trace& trace, const JudgeOptions& stated) {
  const TraceInfo& recorded = trace.info;
  const Profile* profile = stated.profile;
  std::optional<Precision> precision = stated.precision;
  if (!precision && profile != nullptr && profile->sets_precision)
    precision = profile->numerics.precision;
  const std::string usual_cache(profile != nullptr ? profile->numerics.cache.name() : "f32");
  const Numerics declared = concerning(fmt::format("trace '{}'", trace.name), [&] {
    return parse_numerics(recorded.precision.empty() || precision ? "f32" : recorded.precision,
                          stated.cache.value_or(recorded.kv.empty() ? usual_cache : recorded.kv),
                          overridden(recorded.numerics, stated.numerics));
  });

  Numerics numerics = declared;
  if (precision || profile != nullptr) {
    // The trace may still make the limits tighter, but not looser.
    numerics = profile != nullptr ? profile->numerics : Numerics();
    numerics.eager_attention = numerics.eager_attention && declared.eager_attention;
    numerics.precision = precision.value_or(declared.precision);
    numerics.cache = declared.cache;
  }
  const bool is_coarser = info(declared.value_type()).bits < info(declared.cache.type).bits;
  numerics.value_cache = stated.cache && is_coarser ? std::nullopt : declared.value_cache;
  numerics = parse_numerics(info(numerics.precision).name, numerics.cache.name(),
                            overridden(numerics_details(numerics), stated.numerics));
  concerning(fmt::format("trace '{}'", trace.name), [&] { require_plausible(numerics); });
  numerics.ggml_device = ggml_device_of(recorded.device, recorded.engine);

  std::vector<std::string> taken_on_trust;
  if (!stated.cache && numerics.cache.name() != usual_cache)
    taken_on_trust.push_back(fmt::format("kv={}", numerics.cache.name()));
  if (!precision && profile == nullptr)
    std::ranges::copy(widening_settings(recorded.numerics, stated.numerics),
                      std::back_inserter(taken_on_trust));
  std::string source = precision ? "flags" : "trace";
  if (!precision && recorded.precision.empty()) {
    numerics.precision = infer_precision(trace);
    source = "inferred";
  }
  std::string_view profile_name = profile != nullptr ? profile->name : "";
  if (numerics.ggml_kernels)
    profile_name = numerics.ggml_gpu_kernels ? "llama.cpp-gpu" : "llama.cpp";
  return {numerics,
          {std::string(info(numerics.precision).name), std::string(numerics.cache.name()),
           numerics.eager_attention ? "eager" : "fused", source, std::string(profile_name),
           taken_on_trust, numerics.weights ? numerics.weights->text("channel") : "",
           numerics.activations_text()}};
}

QkOrder resolve_qk_order(const Trace& trace, std::optional<QkOrder> stated, QkOrder fallback) {
  if (stated) return *stated;
  return trace.info.qk_order.empty() ? fallback : parse_qk_order(trace.info.qk_order);
}

}  // namespace lockstep
