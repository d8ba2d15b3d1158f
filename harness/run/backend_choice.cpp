#include "harness/run/backend_choice.hpp"

#include <fmt/format.h>

#include "cuda/backend.hpp"
#include "engine/workspace.hpp"
#include "harness/cublas/products.hpp"

namespace lockstep {
namespace {

double gpu_bytes_for(const Model& model, const engine::SessionLimits& limits) {
  std::set<Weight> weights;  // a tied one is held once
  for (const TensorSpec& spec : tensor_specs(model.config())) weights.insert(model.weight(spec.id));
  // Recording a site takes room for two more copies of it.
  double bytes = engine::KvCache::most_bytes(model.config(), limits) +
                 3 * engine::Workspace::arena_bytes(model.config(), limits) + cuda::scratch_bytes;
  for (const Weight& weight : weights) bytes += static_cast<double>(weight.bytes().size());
  return bytes + (cuda::has_fast_f64() ? cublas_products_bytes : 0);
}

std::string why_not_on_gpu(const RunSpec& spec, const AnyModel& model,
                           const engine::SessionLimits& limits) {
  if (!cuda::available()) return cuda::why_unavailable();
  if (std::string why = cuda::why_not_in(spec.options.precision); !why.empty()) return why;
  const double needed = gpu_bytes_for(model.for_backends(), limits);
  const auto free = static_cast<double>(cuda::free_memory());
  if (needed <= free) return "";
  return fmt::format("this run needs {:.1f} GB of the GPU's memory, and {:.1f} GB are free",
                     needed / 1e9, free / 1e9);
}

}  // namespace

std::optional<std::string> choose_backend(RunSpec& spec, std::string_view name,
                                          const AnyModel& model,
                                          const engine::SessionLimits& limits) {
  const std::optional<BackendKind> named = parse_backend(name);
  spec.backend = named.value_or(BackendKind::Avx);
  if (spec.backend != BackendKind::Reference) model.for_backends();
  const bool asks_for_cpu =
      spec.options.isa != "auto" || !cuda::computes_in(spec.options.precision);
  if (named || asks_for_cpu || !cuda::sees_a_gpu()) return std::nullopt;
  // The CPU has no tf32, so there the GPU's own refusal is the better message.
  if (const std::string why = why_not_on_gpu(spec, model, limits);
      !why.empty() && spec.options.precision != Precision::Tf32)
    return "the avx backend is used in place of cuda: " + why;
  spec.backend = BackendKind::Cuda;
  return std::nullopt;
}

}  // namespace lockstep
