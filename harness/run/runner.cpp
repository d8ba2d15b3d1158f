#include "harness/run/runner.hpp"

#include <algorithm>

#include "cuda/backend.hpp"
#include "engine/avx/backend.hpp"
#include "engine/model/named.hpp"
#include "engine/session.hpp"
#include "harness/support/checksum.hpp"
#include "harness/support/progress.hpp"
#include "reference/session.hpp"

namespace lockstep {
namespace {

constexpr auto backends = std::to_array<Choice<BackendKind>>({{"reference", BackendKind::Reference},
                                                              {"avx", BackendKind::Avx},
                                                              {"cuda", BackendKind::Cuda}});

std::unique_ptr<engine::Backend> make_backend(const RunSpec& spec) {
  const auto make = spec.backend == BackendKind::Cuda ? cuda::make_backend : avx::make_backend;
  return with_faults(make(spec.options), spec.injections);
}

// Passes either kind of session's sites to a sink, and reports progress as they go by.
class Relay final : public engine::Observer, public reference::Observer {
 public:
  Relay(const Model& model, const RunSpec& spec, const Job& job, Sink* sink)
      : sink_(sink),
        layers_(static_cast<double>(model.config().layers)),
        total_(static_cast<double>(job.rows())),
        progress_(fmt::format("running the {} backend", name_of(spec.backend))) {}

  void start_step(RowRange rows) { step_ = rows; }

  bool wants(Site site) const override {
    if (site.kind == SiteKind::LayerOut) {
      const double within_step = static_cast<double>(step_.size()) * (site.layer + 1) / layers_;
      progress_.update((static_cast<double>(step_.begin) + within_step) / total_);
    }
    return sink_ != nullptr && sink_->wants(site);
  }
  void observe(Site site, std::span<const float> values, size_t rows) override {
    sink_->take(site, values, rows);
  }
  void observe(Site site, const Matrix& values) override {
    sink_->take(site, std::span<const double>(values.values), values.rows.size());
  }

 private:
  Sink* sink_;
  double layers_;
  double total_;
  RowRange step_;
  mutable Progress progress_;
};

template <typename Session>
std::vector<Token> drive(Session& session, const Job& job, Relay& relay, bool feeds_last) {
  std::vector<Token> tokens = job.tokens;
  size_t done = 0;
  for (const size_t rows : job.steps) {
    if (!feeds_last && tokens.size() == job.rows()) break;
    relay.start_step({done, done + rows});
    const auto logits = session.feed(std::span(tokens).subspan(done, rows), &relay);
    done += rows;
    if (done == tokens.size() && done < job.rows()) {
      tokens.push_back(static_cast<Token>(std::ranges::max_element(logits) - logits.begin()));
    }
  }
  return tokens;
}

engine::SessionLimits limits_for(const Model& model, const RunSpec& spec, const Job& job,
                                 const Sink* sink) {
  engine::SessionLimits limits{job.rows(), std::ranges::max(job.steps)};
  for (const Injection& injection : spec.injections) limits.context += injection.spare_slots();
  for (int layer = 0; sink != nullptr && layer < static_cast<int>(model.config().layers); ++layer) {
    limits.attention_weights = limits.attention_weights ||
                               sink->wants({SiteKind::AttnScores, layer}) ||
                               sink->wants({SiteKind::AttnProbs, layer});
  }
  return limits;
}

RunResult run_in_order(const Model& model, const RunSpec& spec, const Job& job, Sink* sink) {
  Relay relay(model, spec, job, sink);
  if (spec.backend == BackendKind::Reference) {
    reference::Session session(model, {spec.options.threads, spec.products});
    return {drive(session, job, relay, sink != nullptr),
            fmt::format("{} products", spec.products->name)};
  }
  const auto backend = make_backend(spec);
  engine::Session session(model, *backend, limits_for(model, spec, job, sink));
  return {drive(session, job, relay, sink != nullptr), backend->device()};
}

// A step of several rows cannot wait for tokens that are chosen from its own logits.
bool batches_generated_tokens(const Job& job) {
  size_t done = 0;
  return std::ranges::any_of(
      job.steps, [&](size_t rows) { return (done += rows) > job.tokens.size() && rows > 1; });
}

class Fingerprint final : public Sink {
 public:
  bool wants(Site site) const override { return site.layout() != SiteLayout::Keys; }
  void take(Site /*site*/, std::span<const float> values, size_t /*rows*/) override {
    checksum.add(std::as_bytes(values));
  }
  void take(Site /*site*/, std::span<const double> values, size_t /*rows*/) override {
    checksum.add(std::as_bytes(values));
  }

  Checksum checksum;
};

std::string fingerprint(const Model& model, RunSpec spec, const Job& job,
                        std::vector<Injection> injections) {
  spec.injections = std::move(injections);
  Fingerprint sink;
  run(model, spec, job, &sink);
  return sink.checksum.hex();
}

}  // namespace

std::string_view name_of(BackendKind kind) { return name_in(backends, kind); }

BackendKind parse_backend(std::string_view name) {
  if (name == "auto") return cuda::available() ? BackendKind::Cuda : BackendKind::Avx;
  return require_named(backends, name, "backend").value;
}

Numerics RunSpec::numerics() const {
  return {.precision = backend == BackendKind::Reference ? Precision::F64 : options.precision,
          .eager_attention = false};
}

RunResult run(const Model& model, const RunSpec& spec, const Job& job, Sink* sink) {
  model.require_known(job.tokens);
  if (!batches_generated_tokens(job)) return run_in_order(model, spec, job, sink);
  RunResult chosen = run_in_order(model, spec, plan_job(job.tokens, job.generated, ""), nullptr);
  if (sink == nullptr) return chosen;
  return run_in_order(model, spec, {chosen.tokens, 0, job.steps}, sink);
}

void require_runnable(const Model& model, const RunSpec& spec, const Job& job) {
  if (spec.backend == BackendKind::Reference) {
    if (!spec.injections.empty())
      throw Error("--inject needs an optimised backend, not the reference");
    return;
  }
  make_backend(spec);
  if (spec.injections.empty()) return;
  const std::string clean = fingerprint(model, spec, job, {});
  for (const Injection& injection : spec.injections) {
    if (fingerprint(model, spec, job, {injection}) == clean) {
      throw Error("--inject {} changes nothing with this model, input and steps", injection.text);
    }
  }
}

}  // namespace lockstep
