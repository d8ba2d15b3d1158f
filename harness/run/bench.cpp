#include "harness/run/bench.hpp"

#include <chrono>

#include "base/error.hpp"
#include "base/progress.hpp"
#include "engine/session.hpp"

namespace lockstep {
namespace {

constexpr size_t most_step_rows = 512;

// Only one row of the embedding is read, unless it is the output matrix too.
size_t bytes_read_by_a_step(const Model& model) {
  size_t bytes = 0;
  for (const TensorSpec& spec : tensor_specs(model.config())) {
    if (spec.id.role != Role::Embedding) bytes += model.weight(spec.id).bytes().size();
  }
  return bytes;
}

}  // namespace

engine::SessionLimits BenchPlan::limits(const CacheSpec& cache) const {
  return {.context = context(),
          .step_rows = std::max<size_t>({prefill, std::min(depth, most_step_rows), 1}),
          .cache = cache};
}

reports::Benchmark bench(const Model& model, const RunSpec& spec, const BenchPlan& plan) {
  if (spec.backend == BackendKind::Reference)
    throw Error("bench times an optimised backend; choose avx, cuda or auto");
  if (plan.repeats == 0 || plan.prefill + plan.decode == 0)
    throw Error("there is nothing to time: --repeats, and --prefill or --decode, must be above 0");
  const auto backend = spec.make_backend(model);
  engine::Session session(model, *backend, plan.limits(spec.cache));
  const std::vector<Token> tokens = seeded_tokens(model.config().vocab, plan.context());
  if (plan.depth > 0) session.feed(std::span(tokens).first(plan.depth));

  const auto tokens_per_second = [&](size_t count, size_t step_rows) {
    session.rollback(0, plan.depth);
    const auto start = std::chrono::steady_clock::now();
    for (size_t done = 0; done < count; done += step_rows) {
      throw_if_interrupted();
      session.feed(std::span(tokens).subspan(plan.depth + done, step_rows));
    }
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    return static_cast<double>(count) / taken.count();
  };
  const auto measure = [&](size_t count, size_t step_rows) {
    reports::Speed speed{count, {}};
    if (count == 0) return speed;
    tokens_per_second(step_rows, step_rows);
    for (size_t i = 0; i < plan.repeats; ++i)
      speed.runs.push_back(tokens_per_second(count, step_rows));
    return speed;
  };
  return {.model = model.path().string(),
          .backend = std::string(name_of(spec.backend)),
          .device = backend->device(),
          .precision = std::string(info(spec.options.precision).name),
          .cache = std::string(spec.cache.name()),
          .depth = plan.depth,
          .weight_bytes = bytes_read_by_a_step(model),
          .prefill = measure(plan.prefill, plan.prefill),
          .decode = measure(plan.decode, 1)};
}

}  // namespace lockstep
