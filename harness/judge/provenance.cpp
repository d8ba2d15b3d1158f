#include "harness/judge/provenance.hpp"

#include "base/error.hpp"
#include "base/text.hpp"
#include "harness/trace/ranks.hpp"
#include "harness/trace/site_map.hpp"
#include "reports/findings.hpp"

namespace lockstep {
namespace {

using reference::GraphOrigin;
using reference::with_own_code;

// A mistake in shared code agrees with itself. An engine that states no version may have any.
bool shares_code_with_graph(const Trace& trace, const GraphOrigin& origin) {
  const std::string& engine = trace.info.engine;
  const std::string& maker = origin.maker;
  return are_both_of_transformers(trace, origin) &&
         (engine.empty() || engine == maker ||
          (engine.ends_with(with_own_code) && maker.ends_with(with_own_code)));
}

void enter_unobserved_change(reports::Verdict& verdict, Ledger& ledger, const Trace& trace) {
  constexpr double by_rounding_in_f32 = 1e-5;
  constexpr double by_rounding_in_8_bits = 0.2;
  const std::string& text = trace.info.unobserved_change;
  const double change = text.empty() ? 0 : std::abs(parse_real(text, "unobserved_change"));
  if (change <= by_rounding_in_f32) return;
  const std::string note = fmt::format(
      "recording changed the logits by {:.2g} of their size, so some kernels that run unobserved "
      "were not judged",
      change);
  verdict.notes.push_back(note);
  if (change > by_rounding_in_8_bits) {
    ledger.leave_gap(note + " (`lockstep-llama --observe logits` leaves them all on)");
  } else {
    ledger.trust("the kernels that run only unobserved");
  }
}

bool holds_a_layer(const Trace& trace) {
  return std::ranges::any_of(trace.sites,
                             [](const auto& site) { return site.first.layer != no_layer; });
}

void enter_what_a_server_declares(reports::Verdict& verdict, Ledger& ledger, const Trace& trace) {
  const TraceInfo& info = trace.info;
  if (!info.left_out.empty()) ledger.trust("what the recorder left out: " + info.left_out);
  if (!info.adapter.empty()) verdict.notes.push_back("the engine had the adapter " + info.adapter);
  if (!info.overrides.empty())
    verdict.notes.push_back("the engine overrode config.json with " + info.overrides);
  if (const size_t cached = trace.unrecorded_rows().size(); cached > 0) {
    verdict.notes.push_back(
        fmt::format("{} cached tokens were not recorded, so the reference recomputed them, and the "
                    "attention that reads them is judged less sharply",
                    cached));
  }
  if (info.device.ends_with(", compiled") && !trace.sites.contains({sites::layer_out, 0})) {
    verdict.notes.push_back(
        fmt::format("the engine ran compiled and showed {}; run it eagerly to have a fault placed "
                    "exactly, and a smaller one seen",
                    holds_a_layer(trace) ? "only part of each layer"
                                         : "no layer, so all its layers are judged as one span"));
  }
}

}  // namespace

bool are_both_of_transformers(const Trace& trace, const GraphOrigin& origin) {
  return trace.info.backend == "transformers" && origin.maker.starts_with("transformers");
}

void enter_origin_of_graph(reports::Verdict& verdict, Ledger& ledger, const Trace& trace,
                           const GraphOrigin& origin, bool has_diverged) {
  verdict.graph = origin.maker;
  verdict.claim = "model";
  if (origin.is_the_engines) {
    verdict.claim = "kernels";
    ledger.trust("the wiring and masks of llama.cpp's own graph");
    if (!has_diverged)
      verdict.notes.emplace_back(
          "the graph is the engine's own, so only its kernels are judged; give the source folder "
          "as --model to judge its wiring and conversion too");
  } else if (shares_code_with_graph(trace, origin)) {
    verdict.claim = "kernels";
    ledger.trust(fmt::format("the model's code in {}, which also made the graph", origin.maker));
    if (!has_diverged)
      verdict.notes.emplace_back(
          "a graph of the engine's own code judges only its kernels; to judge that code too, name "
          "a Python with another version of transformers in LOCKSTEP_PYTHON");
  }
  if (!origin.doubt.empty()) ledger.trust(origin.doubt);
  if (!origin.ignored_settings.empty()) ledger.trust("the model's unknown settings");

  std::vector<reports::Place> unconverted;
  unconverted.reserve(origin.unconverted.size());
  for (const Site site : origin.unconverted) unconverted.push_back(place_of(site));
  if (!unconverted.empty()) {
    verdict.warnings.push_back(fmt::format(
        "the GGUF file has nothing like the source's matrix of {}, which is replayed as it is",
        reports::by_site(unconverted)));
  }
}

void enter_origin_of_tensors(reports::Verdict& verdict, Ledger& ledger, const Trace& trace,
                             const SiteFilter& filter, std::vector<SiteJudgement>& sites) {
  enter_unobserved_change(verdict, ledger, trace);
  if (trace.info.backend == "llama.cpp" && !trace.info.device.empty() &&
      trace.info.device != "cpu" && !trace.info.device.starts_with("Vulkan")) {
    verdict.notes.emplace_back(
        "this backend's roundings follow llama.cpp's source, and have not been run on a device");
  }
  if (!trace.embedded_rows().empty())
    verdict.notes.emplace_back(
        "the engine was fed embeddings, so in those rows embed is taken on trust");
  if (const size_t ranks = Shares::parse(trace.info.shares).ranks; ranks > 0)
    verdict.notes.push_back(fmt::format("the dumps of {} ranks were joined", ranks));
  enter_what_a_server_declares(verdict, ledger, trace);
  if (!trace.info.ranks.empty())
    ledger.trust(fmt::format("the others of its {} ranks", trace.info.ranks));
  if (trace.info.map.empty()) return;

  const SiteMap map = SiteMap::parse(trace.info.map);
  for (SiteJudgement& site : sites) {
    if (site.finding && map.sources.contains(site.site))
      site.finding->tensor = map.sources.at(site.site).text();
  }
  if (!map.unpaired.empty()) {
    verdict.notes.push_back(
        fmt::format("tensors of the engine that are paired with no site, which `show` lists: {}",
                    map.unpaired.size()));
  }
  if (!verdict.is_of_tokens) return;
  if (!map.unpaired.empty() && !holds_a_layer(trace))
    ledger.leave_gap("none of the engine's tensors was paired with a site of any layer");
  if (!filter.judges({sites::logits})) return;
  if (!map.rival_logits.empty())
    ledger.trust("what the map leaves out but may be the logits: " + first_few(map.rival_logits));
  // Tensors that agree may be only those before a fault.
  if (!trace.sites.contains({sites::logits}))
    ledger.leave_gap(
        "no tensor holds the logits, so those that are paired may stop short of a fault");
}

}  // namespace lockstep
