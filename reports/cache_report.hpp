#pragma once

#include "reports/verdict.hpp"

namespace lockstep::reports {

struct LayerCost {
  size_t hot_tokens = 0;
  size_t cold_tokens = 0;
  size_t bytes = 0;
  double quantizing_seconds = 0;
  double error = 0;  // that its own cache puts into its attention, as a share of the result
  std::vector<double> head_errors = {};
};

struct CacheCost {
  std::string name;
  double perplexity = 0;
  LogitDrift drift;  // from the f32 cache
  size_t quantized_groups = 0;
  size_t budget = 0;
  std::vector<LayerCost> layers;
};

// What `cache-report` measured.
struct CacheReport {
  std::string model;
  std::string backend;
  std::vector<size_t> steps;
  std::vector<CacheCost> caches;  // f32 first
};

std::string render_text(const CacheReport& report, bool colour);
std::string render_json(const CacheReport& report);

}  // namespace lockstep::reports
