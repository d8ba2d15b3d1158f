#pragma once

#include "engine/kv_cache.hpp"
#include "harness/inject/injection.hpp"
#include "harness/models/any_model.hpp"
#include "harness/numerics/numerics.hpp"
#include "harness/run/external.hpp"
#include "harness/run/job.hpp"
#include "reference/graph/graph.hpp"

namespace lockstep {

enum class BackendKind { Reference, Avx, Cuda };

std::string_view name_of(BackendKind kind);
// Nothing for "auto".
std::optional<BackendKind> parse_backend(std::string_view name);

// Who computes, and how.
struct RunSpec {
  BackendKind backend = BackendKind::Avx;
  engine::BackendOptions options;
  const reference::Products* products = &reference::scalar_products;  // for the reference
  std::vector<Injection> injections;
  CacheSpec cache = {};
  // In place of the named backend's own.
  std::function<std::unique_ptr<engine::Backend>(const engine::BackendOptions&)> factory = {};
  // In place of any backend. Only `capture` runs it.
  std::optional<ExternalEngine> external = {};

  // Sites that the reference computes in the backend's place.
  std::set<Site> from_reference = {};
  bool faults_must_show = true;  // a planted fault that changes nothing is an error

  static RunSpec of_reference(const reference::Compute& compute) {
    return {BackendKind::Reference, {.threads = compute.threads}, compute.products, {}};
  }
  Numerics numerics() const;
  std::unique_ptr<engine::Backend> make_backend(const AnyModel& any_model) const;
};

// The size of session in which an optimised backend runs the job.
engine::SessionLimits session_limits(const RunSpec& spec, const Job& job, bool attention_weights);

// Receives the sites of a run from any backend.
class Sink {
 public:
  virtual ~Sink() = default;

  virtual bool wants(Site site) const = 0;
  virtual void take(Site site, std::span<const float> values, size_t rows) = 0;
  virtual void take(Site site, std::span<const double> values, size_t rows) = 0;
  // What an optimised step returned for its last row, whether or not any site is wanted.
  virtual void take_result(std::span<const float> /*logits*/) {}
};

struct RunResult {
  Timeline timeline;            // what was really fed
  std::vector<Token> tokens;    // the input and those generated
  std::vector<Sample> samples;  // only if a planted fault concerns them
  std::string device;
  std::vector<engine::LayerCacheStats> cache;  // at the end
};

// `sink` may be null.
RunResult run(const AnyModel& model, const RunSpec& spec, const Job& job, Sink* sink);

}  // namespace lockstep
