#include "harness/replay/drift_limits.hpp"

#include <cmath>
#include <numeric>

#include "base/named.hpp"
#include "base/progress.hpp"
#include "base/text.hpp"
#include "harness/products/library.hpp"
#include "harness/replay/noisy_pass.hpp"

namespace lockstep {
namespace {

constexpr double drift_limit = 6;  // times the RMS drift of the noisy runs

struct DriftClass {
  std::string_view name;
  Numerics numerics;
};

const std::vector<DriftClass>& drift_classes() {
  using enum Precision;
  static const std::vector<DriftClass> classes = {
      {"f32", {F32}},
      {"f16", {F16}},
      {"bf16", {Bf16}},
      {"q8", {Q8}},
      {"ggml", require_named(profiles(), "llama.cpp", "profile").numerics},
      {"kv_q8_0", {.cache = {WeightType::Q8_0}}},
      {"kv_q4_0", {.cache = {WeightType::Q4_0}}}};
  return classes;
}

// Small steps round most coarsely, and an engine may choose them.
Timeline one_by_one(const Timeline& timeline) {
  Timeline single;
  for (const RowInfo& row : timeline.rows()) single.append_step({&row.token, 1});
  return single;
}

// Squared lengths, by row.
struct Drift {
  std::vector<double> errors;
  std::vector<double> lengths;

  void add(const Ensemble& values) {
    const Matrix variance = values.variance();
    for (size_t row = variance.rows.begin; row < variance.rows.end; ++row) {
      errors.push_back(std::reduce(variance[row].begin(), variance[row].end()));
      lengths.push_back(reference::dot(values.exact[row], values.exact[row]));
    }
  }

  // A few runs say little about one row, so the site's mean share is a floor for all of them.
  void write_limits(Matrix& limits, size_t column) const {
    double share = 0;
    for (size_t row = 0; row < errors.size(); ++row)
      share +=
          lengths[row] > 0 ? errors[row] / lengths[row] / static_cast<double>(errors.size()) : 0;
    for (size_t row = 0; row < errors.size(); ++row) {
      const double limit = drift_limit * std::sqrt(std::max(errors[row], share * lengths[row]));
      // So that the last bits of a library's products do not reach the file.
      limits[row][column] = round_to(Precision::Bf16, static_cast<float>(limit));
    }
  }
};

std::string class_of_cache(WeightType type) {
  if (is_fp8(type)) type = WeightType::Q4_0;  // which is coarser
  return fmt::format("{}{}", info(type).block_values > 1 ? "kv_" : "", info(type).name);
}

}  // namespace

std::string drift_class_names() { return replace_all(list_names(drift_classes()), " ", ""); }

std::map<Site, Matrix> predict_drift(const Trace& exact, const reference::Graph& graph,
                                     size_t threads) {
  const std::vector<DriftClass>& classes = drift_classes();
  const Timeline timeline =
      reference::depends_on_steps(graph) ? exact.timeline : one_by_one(exact.timeline);
  std::vector<bool> is_stored;
  for (const reference::Node& node : graph) is_stored.push_back(exact.sites.contains(node.site));
  std::map<Site, Matrix> limits;
  Progress progress("measuring the drift of correct engines");
  for (size_t column = 0; column < classes.size(); ++column) {
    progress.update(static_cast<double>(column) / static_cast<double>(classes.size()));
    NoisyPass pass{graph, timeline, classes[column].numerics, {threads, &openblas_products}};
    pass.rounds_every_run = true;
    pass.inputs = &exact;
    std::map<Site, Drift> drifts;
    pass.run(is_stored, [&](size_t node, const Ensemble& values) {
      const Site site = graph[node].site;
      drifts[site].add({exact.read(site, values.exact.rows), values.noisy});
    });
    for (const auto& [site, drift] : drifts) {
      limits.try_emplace(site, RowRange{0, timeline.size()}, classes.size());
      drift.write_limits(limits.at(site), column);
    }
  }
  return limits;
}

std::vector<double> drift_weights(const Trace& golden, const Numerics& numerics) {
  const std::vector<std::string_view> names = split(golden.info.drift_classes, ",");
  std::vector<double> weights(names.size());
  const auto allow = [&](std::string_view name, double weight = 1) {
    const auto column = std::ranges::find(names, name);
    if (column == names.end()) throw Error("golden '{}' has no limits for {}", golden.name, name);
    double& own = weights[static_cast<size_t>(column - names.begin())];
    own = std::max(own, weight);
  };
  if (numerics.has_schemes()) {
    throw Error(
        "golden '{}' has no limits for an engine that quantises by a scheme; judge it by replay",
        golden.name);
  }
  const Precision precision = numerics.precision == Precision::Tf32
                                  ? Precision::F16
                                  : std::max(numerics.precision, Precision::F32);
  constexpr double truncation = 8;  // what K/16 adds to the root of K, for the widest products
  allow("f32", numerics.truncating_accumulator ? truncation : 1);
  allow(info(precision).name, std::sqrt(std::max(1.0, static_cast<double>(numerics.split_k) / 2)));
  if (numerics.f16_activation_table) allow("f16");
  if (numerics.ggml_kernels) allow("ggml");
  allow(class_of_cache(numerics.cache.type));
  allow(class_of_cache(numerics.value_type()));
  if (const auto& mixed = numerics.cache.mixed) {
    allow(class_of_cache(mixed->keys));
    allow(class_of_cache(mixed->values));
  }
  return weights;
}

}  // namespace lockstep
