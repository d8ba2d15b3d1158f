#include "base/error.hpp"
#include "base/text.hpp"
#include "harness/cli/commands.hpp"
#include "harness/cli/output.hpp"
#include "harness/cli/protect.hpp"
#include "harness/cli/resolve.hpp"
#include "harness/commands/cache_cost.hpp"
#include "harness/run/bench.hpp"
#include "harness/run/effect.hpp"
#include "harness/run/record.hpp"
#include "reports/wording.hpp"

namespace lockstep::cli {
namespace {

void require_input(const Arguments& a) {
  if (a.prompt || a.prompt_file || a.tokens || a.tokens_file) return;
  throw Error("give an input: --prompt, --prompt-file, --tokens or --tokens-file");
}

// A run that records nothing may hold a second copy of the weights.
RunSpec fastest_spec_of(const Arguments& arguments, const AnyModel& model) {
  RunSpec spec = run_spec_of(arguments, model);
  spec.options.repacking_budget = SIZE_MAX;
  return spec;
}

// These commands judge nothing, so the reference may run a model that no backend can.
void settle_any_backend(RunSpec& spec, const Arguments& arguments, const AnyModel& model,
                        const engine::SessionLimits& limits) {
  if (!model.runs_on_backends() && !spec.external && !parse_backend(arguments.backend) &&
      spec.options.precision <= Precision::F32) {
    spec.backend = BackendKind::Reference;
    return;
  }
  settle_backend(spec, arguments, model, limits);
}

void print_ids(std::span<const Token> tokens) { fmt::print("{}\n", fmt::join(tokens, ",")); }

}  // namespace

int trace_command(const Arguments& arguments) {
  const std::filesystem::path output = arguments.output.value();
  protect_inputs(arguments, output);
  if (std::filesystem::is_directory(output))
    throw Error("'{}' is a folder; name a file", output.string());
  const AnyModel model(arguments.model.value(), arguments.model_options);
  const SiteFilter filter(arguments.layers, arguments.sites);
  require_within(filter, model);
  RunSpec spec = run_spec_of(arguments, model);
  const Job job = job_of(arguments, model, spec);
  settle_any_backend(spec, arguments, model,
                     session_limits(spec, job, filter.records_attention_weights(job.rows())));
  require_runnable(model, spec, job);
  warn_past_context(model.context(), job.rows());

  const auto wants = [&](Site site) { return filter.records(site, job.rows()); };
  const RunResult result = record_trace(model, spec, job, {output, wants, arguments.float64});
  fmt::print("Wrote {}: {} in steps of {}, {} backend ({})\n", reports::printable(output.string()),
             reports::counted(job.rows(), "token"), reports::step_sizes(job.steps),
             name_of(spec.backend), result.device);
  if (filter.omits_attention_weights(job.rows())) {
    fmt::print(
        "Left out attn_scores and attn_probs, as always past {} tokens; --sites all keeps them\n",
        attention_weights_limit);
  }
  return 0;
}

int generate_command(const Arguments& arguments) {
  const AnyModel model(arguments.model.value(), arguments.model_options);
  require_input(arguments);
  RunSpec spec = fastest_spec_of(arguments, model);
  Arguments with_count = arguments;
  with_count.generated = arguments.generated.value_or(32);
  const Job job = job_of(with_count, model, spec);
  settle_any_backend(spec, arguments, model, session_limits(spec, job, false));
  const Tokenizer* tokenizer = arguments.ids ? nullptr : &model.tokenizer();
  require_runnable(model, spec, job);
  warn_past_context(model.context(), job.rows());

  const std::vector<Token> tokens = run(model, spec, job, nullptr).tokens;
  if (tokenizer == nullptr) {
    print_ids(tokens);
  } else {
    fmt::print("{}\n", reports::printable(tokenizer->decode(tokens), "\n\t"));
  }
  return 0;
}

int cache_report_command(const Arguments& arguments) {
  const AnyModel model(arguments.model.value(), arguments.model_options);
  require_input(arguments);
  const Job job = plan_job(input_of(arguments, model), arguments.generated.value_or(0),
                           arguments.steps.empty() ? "32" : arguments.steps);
  const std::string names = arguments.caches.value_or("f16,bf16,q8_0,q4_0,mixed");
  std::vector<CacheSpec> caches;
  for (const std::string_view name : split(names, ", "))
    caches.push_back(cache_of(arguments, name));
  Arguments one_cache = arguments;
  one_cache.judge.cache = names.find("mixed") == std::string::npos ? "f32" : "mixed";
  warn_past_context(model.context(), job.rows());
  RunSpec spec = run_spec_of(one_cache, model);
  spec.cache = {};  // the exact one, which is always run too, is the largest
  settle_any_backend(spec, arguments, model, session_limits(spec, job, false));
  return publish(arguments, measure_cache_costs(model.for_backends(), spec, job, caches));
}

int bench_command(const Arguments& arguments) {
  const AnyModel model(arguments.model.value(), arguments.model_options);
  const BenchPlan usual;
  const BenchPlan plan{
      arguments.prefill.value_or(usual.prefill), arguments.decode.value_or(usual.decode),
      arguments.depth.value_or(usual.depth), arguments.repeats.value_or(usual.repeats)};
  warn_past_context(model.context(), plan.context());
  RunSpec spec = fastest_spec_of(arguments, model);
  settle_any_backend(spec, arguments, model, plan.limits(spec.cache));
  return publish(arguments, bench(model.for_backends(), spec, plan));
}

int tokenize_command(const Arguments& arguments) {
  require_input(arguments);
  print_ids(input_of(arguments, AnyModel(arguments.model.value(), arguments.model_options)));
  return 0;
}

}  // namespace lockstep::cli
