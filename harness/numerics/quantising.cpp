#include "harness/numerics/quantising.hpp"

namespace lockstep {
namespace {

using reference::OpKind;
using reference::Scheme;

bool multiplies_by_weights(const reference::Node& node) {
  return reference::kind_of(node.op) == OpKind::Product ||
         reference::kind_of(node.op) == OpKind::Experts;
}

const std::vector<Scheme>& schemes_of_input(const reference::Node& node, const Numerics& numerics) {
  return numerics.activations ? *numerics.activations : node.input_schemes;
}

void add_quantised_inputs(const RowOfNode& where, std::vector<Rounding>& ways) {
  std::vector<Scheme> schemes = schemes_of_input(where.node, where.numerics);
  // Engines often compute the logits of a step's last row alone.
  if (!schemes.empty() && schemes.front().block_rows > 1 && where.node.site.name == sites::logits) {
    schemes.push_back(schemes.front());
    schemes.back().block_rows = 1;
  }
  std::vector<Rounding> quantised;
  for (const Scheme& scheme : schemes) {
    for (const Scheme& way : scheme.conventions(where.numerics.narrow_type()))
      quantised.push_back({.schemes = {way}});
  }
  ways.insert(ways.begin(), quantised.begin(), quantised.end());
}

// Engines leave some matrices as they are, such as the output's.
void add_quantised_weights(const Scheme& scheme, std::vector<Rounding>& ways) {
  const std::vector<Rounding> plain = ways;
  for (Rounding& way : ways) way.weights = scheme;
  if (scheme.rule != Scheme::Rule::Unknown) ways.insert(ways.end(), plain.begin(), plain.end());
}

// A table may have a convention of its own: ONNX Runtime gives it 8 bits and a zero point,
// whatever the others have.
std::vector<Rounding> quantised_tables(const RowOfNode& where) {
  const Scheme& scheme = *where.numerics.weights;
  if (scheme.rule == Scheme::Rule::Unknown || !where.is_recorded)
    return {{.weights = scheme.as_noise()}};
  std::vector<Rounding> ways(1);
  Scheme of_onnx = scheme;
  of_onnx.levels = Scheme::Levels::Unsigned;
  of_onnx.bits = 8;
  for (const Scheme& one : {scheme, of_onnx}) {
    for (const Scheme& way : one.conventions(where.numerics.narrow_type()))
      ways.push_back({.weights = way});
  }
  return ways;
}

// For Q, K and V.
using CacheSchemes = std::array<Scheme, 3>;

// An engine with an FP8 cache takes the checkpoint's scales, or else 1.
std::vector<CacheSchemes> fp8_cache_schemes(const reference::Node& node, const Numerics& numerics) {
  std::vector<CacheSchemes> all(node.cache_schemes.empty() ? 1 : 2);
  const bool is_e5m2 = numerics.cache.type == WeightType::FP8_E5M2;
  const Scheme unscaled{.levels = is_e5m2 ? Scheme::Levels::E5M2 : Scheme::Levels::E4M3,
                        .fixed_scales = {1}};
  for (size_t i = 0; i < 3; ++i) {
    all.front()[i] = all.back()[i] = unscaled;
    if (all.size() > 1) all.front()[i].fixed_scales = node.cache_schemes[i].fixed_scales;
  }
  return all;
}

std::vector<Rounding> quantised_caches(const RowOfNode& where, std::vector<Rounding> plain) {
  const Numerics& numerics = where.numerics;
  const std::vector<Scheme>& own = where.node.cache_schemes;
  const bool is_stated = numerics.cache_scheme || is_fp8(numerics.cache.type);
  std::vector<CacheSchemes> all;
  if (const auto& scheme = numerics.cache_scheme) {
    all = {{*scheme, *scheme, *scheme}};
  } else if (is_stated) {
    all = fp8_cache_schemes(where.node, numerics);
  } else if (!own.empty()) {
    all = {{own[0], own[1], own[2]}};
  }
  std::vector<Rounding> ways;
  // Kernels that multiply in 8 bits round Q too.
  for (const bool rounds_query : {true, false}) {
    for (const CacheSchemes& schemes : all) {
      for (const Scheme& convention : schemes[1].conventions(numerics.narrow_type())) {
        Rounding& way = ways.emplace_back();
        for (size_t i = rounds_query ? 0 : 1; i < 3; ++i) {
          way.schemes[i] = convention;
          way.schemes[i]->fixed_scales = schemes[i].fixed_scales;
        }
      }
    }
  }
  if (!is_stated) ways.insert(ways.end(), plain.begin(), plain.end());
  return ways;
}

}  // namespace

std::vector<Rounding> with_schemes(const RowOfNode& where, std::vector<Rounding> ways) {
  const OpKind kind = reference::kind_of(where.node.op);
  if (kind == OpKind::Attention) return quantised_caches(where, std::move(ways));
  if (kind == OpKind::Table && where.numerics.weights) return quantised_tables(where);
  if (!multiplies_by_weights(where.node)) return ways;
  add_quantised_inputs(where, ways);
  if (where.numerics.weights) {
    add_quantised_weights(*where.numerics.weights, ways);
  } else if (where.node.weight_scheme && where.is_recorded) {
    // In a span, the noise of inputs in FP8 is as large, and covers this too.
    add_quantised_weights(*where.node.weight_scheme, ways);
  }
  return ways;
}

bool rounds_whole_steps(const reference::Node& node, const Numerics& numerics) {
  if (multiplies_by_weights(node))
    return std::ranges::any_of(schemes_of_input(node, numerics), &Scheme::joins_rows);
  if (!reference::reads_cache(node.op)) return false;
  return numerics.cache_scheme ? numerics.cache_scheme->joins_rows()
                               : std::ranges::any_of(node.cache_schemes, &Scheme::joins_rows);
}

}  // namespace lockstep
