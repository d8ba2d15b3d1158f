#pragma once

#include "engine/backend.hpp"
#include "harness/faults/injection.hpp"
#include "harness/run/job.hpp"
#include "harness/trace/numerics.hpp"
#include "reference/graph.hpp"

namespace lockstep {

enum class BackendKind { Reference, Avx, Cuda };

std::string_view name_of(BackendKind kind);
// "auto" is the fastest that is available.
BackendKind parse_backend(std::string_view name);

// Who computes, and how.
struct RunSpec {
  BackendKind backend = BackendKind::Avx;
  engine::BackendOptions options;
  const reference::Products* products = &reference::scalar_products;  // for the reference
  std::vector<Injection> injections;

  Numerics numerics() const;
};

// Receives the sites of a run from any backend.
class Sink {
 public:
  virtual ~Sink() = default;

  virtual bool wants(Site site) const = 0;
  virtual void take(Site site, std::span<const float> values, size_t rows) = 0;
  virtual void take(Site site, std::span<const double> values, size_t rows) = 0;
};

struct RunResult {
  std::vector<Token> tokens;  // the input and those generated
  std::string device;
};

// `sink` may be null.
RunResult run(const Model& model, const RunSpec& spec, const Job& job, Sink* sink);

// Throws if the spec cannot run, or if one of its faults would change nothing in this job.
void require_runnable(const Model& model, const RunSpec& spec, const Job& job);

}  // namespace lockstep
