#include "harness/commands/cache_cost.hpp"

#include <cmath>

#include "base/error.hpp"
#include "base/files.hpp"
#include "harness/compare/drift.hpp"
#include "harness/judge/conclude.hpp"
#include "harness/language/sampler.hpp"
#include "harness/run/effect.hpp"
#include "harness/run/open_trace.hpp"
#include "harness/run/record.hpp"
#include "reference/families/decoder.hpp"

namespace lockstep {
namespace {

constexpr size_t sampled_rows = 32;

double perplexity(const Trace& trace) {
  const Site site{SiteKind::Logits};
  const size_t predicted = trace.timeline.size() - 1;
  double surprise = 0;
  for (const RowRange part : RowSet({0, predicted}).parts(trace.sites.at(site).shape.cols())) {
    const Matrix logits = trace.read(site, part);
    for (size_t row = part.begin; row < part.end; ++row) {
      surprise += log_sum_exp(logits[row]) -
                  logits[row][static_cast<size_t>(trace.timeline[row + 1].token)];
    }
  }
  return std::exp(surprise / static_cast<double>(predicted));
}

// Each head's result against exact attention over the run's own Q, K and V. That charges a layer
// for its own cache, and not for what earlier layers passed on.
void measure_heads(const Trace& trace, const reference::Graph& graph,
                   const reference::Node& attention, const reference::Compute& compute,
                   reports::LayerCost& cost) {
  const size_t rows = trace.timeline.size();
  std::vector<Matrix> inputs;
  inputs.reserve(attention.inputs.size());
  for (const size_t input : attention.inputs)
    inputs.push_back(trace.read(graph[input].site, {0, rows}));
  const size_t samples = std::min(sampled_rows, rows);
  const auto row_of = [&](size_t sample) {
    return (sample + 1) * rows / samples - 1 - sample % (rows / samples);
  };
  std::vector<Matrix> exact(samples);
  compute.for_each({0, samples}, [&](size_t sample) {
    const RowRange row{row_of(sample), row_of(sample) + 1};
    exact[sample] = reference::evaluate(
        attention.op, {trace.timeline, row, {&inputs[0], &inputs[1], &inputs[2]}});
  });

  std::vector<double> errors(attention.type.row().heads);
  double size = 0;
  for (const Matrix& expected : exact) {
    const Matrix actual = trace.read(attention.site, expected.rows);
    for (size_t i = 0; i < expected.cols; ++i) {
      errors[i / attention.type.row().width] += std::pow(actual.values[i] - expected.values[i], 2);
      size += std::pow(expected.values[i], 2);
    }
  }
  // Against the layer's mean head, so that a head that says almost nothing does not top the list.
  const auto heads = static_cast<double>(errors.size());
  double total = 0;
  for (const double error : errors) {
    cost.head_errors.push_back(error == 0 ? 0 : std::sqrt(error * heads / size));
    total += error;
  }
  cost.error = total == 0 ? 0 : std::sqrt(total / size);
}

std::string describe(const CacheSpec& cache) {
  if (!cache.mixed) return std::string(cache.name());
  return fmt::format("mixed {}/{}", info(cache.mixed->keys).name, info(cache.mixed->values).name);
}

reports::CacheCost cost_of(const Model& model, const RunSpec& spec, const RunResult& run,
                           const Trace& exact, const Trace& trace) {
  reports::CacheCost cost;
  cost.name = describe(spec.cache);
  cost.perplexity = perplexity(trace);
  cost.quantized_groups = run.timeline.quantizations().size();
  cost.budget = spec.cache.mixed ? spec.cache.mixed->budget : 0;
  reports::Verdict drift;
  const QkOrder order = model.qk_order();
  measure_drift({{exact, order, order}, {trace, order, order}, {exact.timeline, trace.timeline}},
                drift);
  cost.drift = drift.logit_drift.value();

  const reference::Graph graph = reference::build_graph(model);
  for (const reference::Node& node : graph) {
    if (!reference::is_attention(node.op)) continue;
    const auto& [hot, cold, bytes, seconds] = run.cache[static_cast<size_t>(node.site.layer)];
    cost.layers.push_back({hot, cold, bytes, seconds});
    measure_heads(trace, graph, node, {spec.options.threads}, cost.layers.back());
  }
  return cost;
}

bool is_measured(Site site) {
  using enum SiteKind;
  return site.name == QRope || site.name == KRope || site.name == VProj ||
         site.name == AttnContext || site.name == Logits;
}

}  // namespace

reports::CacheReport measure_cache_costs(const Model& model, RunSpec spec, const Job& job,
                                         const std::vector<CacheSpec>& caches) {
  if (spec.backend == BackendKind::Reference)
    throw Error("a cache report needs an optimised backend");
  if (job.rows() < 2) throw Error("perplexity needs at least 2 tokens");
  for (const CacheSpec& cache : caches) cache.validate(model.config());
  spec.cache = {};
  require_runnable(model, spec, job);

  const ScratchFolder scratch;
  const RunResult exact_run =
      record_trace(model, spec, job, {scratch.path() / "exact.h5", is_measured});
  const auto exact = open_trace(scratch.path() / "exact.h5");
  reports::CacheReport report{model.path().string(),
                              describe_backend(*exact),
                              job.steps,
                              {cost_of(model, spec, exact_run, *exact, *exact)}};
  for (const CacheSpec& cache : caches) {
    if (cache.is_exact()) continue;
    spec.cache = cache;
    const RunResult run = record_trace(model, spec, job.forced(exact_run.tokens),
                                       {scratch.path() / "other.h5", is_measured});
    report.caches.push_back(
        cost_of(model, spec, run, *exact, *open_trace(scratch.path() / "other.h5")));
  }
  return report;
}

}  // namespace lockstep
