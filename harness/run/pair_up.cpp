#include "harness/run/pair_up.hpp"

#include "base/error.hpp"
#include "base/files.hpp"
#include "harness/matching/match.hpp"
#include "harness/products/library.hpp"

namespace lockstep {
namespace {

// An engine's own graph has the names that its dump has.
SiteMap map_by_name(const Trace& trace, const KnownSites& known) {
  SiteMap map;
  for (const LooseTensor& tensor : trace.loose) {
    if (const Site site = parse_open_site(tensor.name); known.shapes.contains(site))
      map.sources[site] = {tensor.name};
  }
  return map;
}

SiteMap fitted_map(const Trace& trace, const AnyModel& model, const PairingOptions& options) {
  if (!options.may_fit) {
    throw Error(
        "its tensors have names of their own, and a gate fits nothing; store their pairing with "
        "`check --save-map`, and name that file as the cases' map");
  }
  for (const RowInfo& row : trace.timeline.rows()) model.require_known({&row.token, 1});
  const QkOrder declared =
      trace.info.qk_order.empty() ? model.qk_order() : parse_qk_order(trace.info.qk_order);
  return match_by_value(trace, model.graph(trace.timeline.longest()),
                        options.qk_order.value_or(declared), model.qk_order(),
                        {options.threads, &quick_openblas_products});
}

}  // namespace

KnownSites PairingOptions::sites_of(const AnyModel& model, size_t tokens) const {
  KnownSites known = model.sites(tokens);
  known.takes_any_name = is_asked_for();
  return known;
}

std::unique_ptr<Trace> pair_up(std::unique_ptr<Trace> trace, const AnyModel& model,
                               const PairingOptions& options) {
  if (trace->loose.empty()) {
    if (options.saved_map) throw Error("trace '{}' has no tensor to pair", trace->name);
    return trace;
  }
  const KnownSites known = model.sites(trace->timeline.longest());
  if (options.map) {
    return concerning(fmt::format("map '{}'", options.map->string()), [&] {
      return apply_map(std::move(trace), SiteMap::parse(MappedFile(*options.map).text()), known);
    });
  }
  trace = concerning(fmt::format("trace '{}'", trace->name), [&] {
    SiteMap map =
        model.has_engines_graph() ? map_by_name(*trace, known) : fitted_map(*trace, model, options);
    return apply_map(std::move(trace), std::move(map), known);
  });
  if (options.saved_map)
    write_file(*options.saved_map, SiteMap::parse(trace->info.map).to_json(true) + "\n");
  return trace;
}

}  // namespace lockstep
