#include "harness/run/effect.hpp"

#include "base/checksum.hpp"
#include "base/error.hpp"

namespace lockstep {
namespace {

class Fingerprint final : public Sink {
 public:
  bool wants(Site site) const override { return site.layout() != SiteLayout::Keys; }
  void take(Site /*site*/, std::span<const float> values, size_t /*rows*/) override {
    checksum.add(std::as_bytes(values));
  }
  void take(Site /*site*/, std::span<const double> values, size_t /*rows*/) override {
    checksum.add(std::as_bytes(values));
  }
  void take_result(std::span<const float> logits) override {
    tops.push_back(static_cast<Token>(std::ranges::max_element(logits) - logits.begin()));
  }

  Checksum checksum;
  std::vector<Token> tops;  // by step
};

std::string fingerprint(const AnyModel& model, RunSpec spec, const Job& job,
                        std::vector<Injection> injections) {
  spec.injections = std::move(injections);
  Fingerprint sink;
  const RunResult result = run(model, spec, job, &sink);
  for (const auto& [row, token, scores] : result.samples) {
    if (token != sink.tops[static_cast<size_t>(result.timeline[row].step)])
      sink.checksum.add(std::as_bytes(std::span(&token, 1)));
  }
  return sink.checksum.hex();
}

}  // namespace

void require_runnable(const AnyModel& model, const RunSpec& spec, const Job& job) {
  if (spec.external) {
    if (!spec.injections.empty())
      throw Error("--inject cannot reach the engine of a --run command");
    return;
  }
  if (spec.backend == BackendKind::Reference) {
    if (!spec.injections.empty())
      throw Error("--inject needs an optimised backend, not the reference");
    if (!spec.cache.is_exact())
      throw Error("the reference keeps exact keys and values; --kv needs an optimised backend");
    return;
  }
  spec.make_backend(model);
  spec.cache.validate(model.for_backends().config());
  if (spec.injections.empty() || !spec.faults_must_show) return;
  const std::string clean = fingerprint(model, spec, job, {});
  for (const Injection& injection : spec.injections) {
    if (injection.planter->needs == Needs::Reset && spec.cache.mixed)
      throw Error("--inject {} needs a cache that is not mixed: a reset frees that one",
                  injection.text);
    if (fingerprint(model, spec, job, {injection}) == clean) {
      throw Error("--inject {} changes nothing with this model, input and steps", injection.text);
    }
  }
}

}  // namespace lockstep
