#include "harness/commands/check.hpp"

#include "base/error.hpp"
#include "cuda/backend.hpp"
#include "harness/commands/shard.hpp"
#include "harness/cublas/products.hpp"
#include "harness/judge/judge.hpp"
#include "harness/trace/identity.hpp"
#include "harness/trace/replies.hpp"

namespace lockstep {

void require_made_by(const Trace& trace, const AnyModel& model) {
  const TraceInfo& info = trace.info;
  if (!info.architecture_id.empty() && info.architecture_id != model.architecture_id()) {
    throw Error("trace '{}' is of a different model than '{}': another architecture ({})",
                trace.name, model.path().string(),
                first_difference(info.config, model.architecture()));
  }
  if (!info.weights_id.empty() && info.weights_id != model.weights_id()) {
    throw Error("trace '{}' is of a different model than '{}': other weights", trace.name,
                model.path().string());
  }
}

reference::Compute compute_for(const JudgeOptions& options, const AnyModel& model, size_t rows) {
  const size_t threads = options.threads;
  if (options.products != nullptr) return {threads, options.products};
  constexpr size_t long_job = 250'000'000;  // multiplications: about a second of scalar replay
  // A formula may do any amount of work for each weight.
  if (!model.takes_tokens()) return {threads, &quick_openblas_products};
  if (model.weight_count() <= long_job / rows) return {threads, &reference::scalar_products};
  const bool gpu_is_faster = !options.leaves_gpu_alone && cuda::has_fast_f64() &&
                             cuda::free_memory() >= cublas_products_bytes;
  return {threads, gpu_is_faster ? &cublas_products() : &quick_openblas_products};
}

reference::Graph graph_of(const AnyModel& model, const Trace& trace) {
  const Timeline& timeline = trace.timeline;
  if (!model.has_graph()) return {};
  if (trace.replies) return model.graph(trace.replies->longest);
  return model.graph(timeline.start_in_the_middle() ? timeline.reach() : timeline.longest());
}

void name_model(reports::Verdict& verdict, const AnyModel& model) {
  verdict.model = model.path().string();
  if (verdict.findings.empty()) return;
  try {
    for (reports::Finding& finding : verdict.findings)
      finding.token_text = model.tokenizer().bytes_of(finding.token);
    for (reports::TokenLabel& label : verdict.tokens)
      label.text = model.tokenizer().bytes_of(label.id);
  } catch (const Error&) {
    return;  // without a tokenizer the ids stand alone
  }
}

reports::Verdict judge_by(const AnyModel& model, const Trace& trace, JudgeOptions options) {
  if (options.replays && !options.limits) {
    require_within(options.filter, model);
    // Replies take a dozen passes, and more to name a cause.
    const size_t rows = trace.replies ? 16 * trace.replies->rows : trace.timeline.size();
    options.products = compute_for(options, model, rows).products;
  }
  options.bos = [&model] { return model.bos(); };
  if (options.shard) options.shard->job = job_id(trace, model, options);
  reports::Verdict verdict = judge(graph_of(model, trace), trace, options);
  name_model(verdict, model);
  return verdict;
}

reports::Verdict check(const Trace& trace, const AnyModel& model, JudgeOptions options,
                       std::span<const Token> input) {
  require_made_by(trace, model);
  options.input.assign(input.begin(), input.end());
  return judge_by(model, trace, std::move(options));
}

}  // namespace lockstep
