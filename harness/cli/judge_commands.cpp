#include "base/error.hpp"
#include "base/files.hpp"
#include "base/text.hpp"
#include "harness/cli/commands.hpp"
#include "harness/cli/given_trace.hpp"
#include "harness/cli/output.hpp"
#include "harness/cli/protect.hpp"
#include "harness/cli/resolve.hpp"
#include "harness/commands/bisect/bisect.hpp"
#include "harness/commands/bisect/by_cutting.hpp"
#include "harness/commands/bisect/sweep.hpp"
#include "harness/commands/check.hpp"
#include "harness/commands/diff.hpp"
#include "harness/commands/invariants.hpp"
#include "harness/commands/repro.hpp"
#include "harness/commands/verify.hpp"
#include "harness/commands/verify_calls.hpp"
#include "harness/conversion/diff_models.hpp"
#include "harness/run/open_trace.hpp"
#include "harness/synth/random_model.hpp"
#include "harness/trace/continued.hpp"
#include "reports/findings.hpp"
#include "reports/wording.hpp"

namespace lockstep::cli {
namespace {

namespace fs = std::filesystem;

// It goes beside the traces if they are kept, so that `check` and `diff` can find it.
fs::path write_builtin_model(const fs::path& folder) {
  fs::path file = folder / "lockstep-builtin.gguf";
  write_gguf({model_shapes().front().config}, file);
  return file;
}

// A model that no backend can run is refused here, before Python is asked to describe it.
RunSpec candidate_of(const Arguments& arguments, const AnyModel& model) {
  RunSpec spec = run_spec_of(arguments, model);
  if (!spec.external && spec.backend != BackendKind::Reference) model.for_backends();
  return spec;
}

// Judges a run of the model that was named, or of the built-in one.
template <typename Judge>
int judge_run(const Arguments& arguments, const Judge& judge, bool takes_calls = false,
              decltype(session_limits) limits_of = session_limits) {
  const JudgeOptions options = judge_options_of(arguments);
  const ScratchFolder scratch;
  const AnyModel model(arguments.model
                           ? fs::path(*arguments.model)
                           : write_builtin_model(arguments.output.value_or(scratch.path())),
                       arguments.model_options);
  RunSpec spec = candidate_of(arguments, model);
  if (const auto inputs =
          takes_calls && spec.external ? call_inputs_of(arguments, model) : std::nullopt) {
    if (arguments.output) throw Error("--out is only for a decoder of text");
    return publish(arguments, verify_calls(model, arguments.model_options, spec, *inputs, options));
  }
  const Job job = job_of(arguments, model, spec);
  const auto note =
      settle_backend(spec, arguments, model,
                     limits_of(spec, job, options.filter.records_attention_weights(job.rows())));
  warn_past_context(model.context(), job.rows());
  reports::Verdict verdict = judge(model, spec, job, options);
  if (!arguments.model) verdict.model = "built-in";
  if (note) verdict.notes.push_back(*note);
  return publish(arguments, std::move(verdict));
}

int judge_server(const Arguments& arguments, const servers::Target& given, bool finds_layer) {
  const JudgeOptions options = judge_options_of(arguments);
  require_options_for_replies(options);
  const AnyModel model(arguments.model.value(), arguments.model_options);
  const servers::Target target = with_numerics(given, options);
  const servers::Wishes wishes = wishes_of(arguments, model);
  return publish(arguments,
                 finds_layer
                     ? bisect_by_cutting(target, model, arguments.model_options, wishes, options)
                     : judge_interview(servers::interview(target, model, wishes, true), model,
                                       options, arguments.output));
}

int check_saved_replies(const Arguments& arguments, const JudgeOptions& options) {
  if (!arguments.model) throw Error("replies do not say which model gave them; give --model");
  const AnyModel model(*arguments.model, arguments.model_options);
  if (arguments.earlier_trace || !input_of(arguments, model).empty())
    throw Error("replies have their own prompts, so --after and an input do not apply");
  return publish(arguments, check_replies(*arguments.trace, model, options));
}

}  // namespace

int verify_command(const Arguments& arguments) {
  const std::optional<fs::path> out = arguments.output;
  if (out) {
    for (const char* file : {reference_file, candidate_file, replies_file})
      protect_inputs(arguments, *out / file);
    if (fs::exists(*out) && !fs::is_directory(*out))
      throw Error("--out '{}' is not a folder", out->string());
    fs::create_directories(*out);
  }
  if (!SourceFiles{arguments.images, arguments.audio}.empty() &&
      !(arguments.model && arguments.command))
    throw Error("--image and --audio need a MODEL and --run");
  if (const auto target = target_of(arguments)) return judge_server(arguments, *target, false);
  return judge_run(
      arguments, [&](const auto&... run) { return verify(run..., out); }, true);
}

int bisect_command(const Arguments& arguments) {
  if (const auto target = target_of(arguments))
    return judge_server(arguments, *target, !arguments.for_git);
  if (!arguments.for_git) return judge_run(arguments, bisect);
  return judge_run(
      arguments, [](const auto&... run) { return verify(run..., {}); }, true);
}

int invariants_command(const Arguments& arguments) {
  return judge_run(arguments, check_invariants, false, invariant_limits);
}

int sweep_command(const Arguments& arguments) {
  Sweep sweep(judge_options_of(arguments));
  const auto run_on = [&](const AnyModel& model, const std::string& name, RunSpec spec) {
    const SweepPlan plan(model, arguments.max_tokens);
    warn_past_context(model.context(), plan.jobs.back().rows());
    if (const auto note = settle_backend(spec, arguments, model, plan.limits(spec)))
      sweep.add_note(*note);
    sweep.run(model, name, spec, plan);
  };
  const ScratchFolder scratch;
  const AnyModel first(
      arguments.model ? fs::path(*arguments.model) : write_builtin_model(scratch.path()),
      arguments.model_options);
  run_on(first, arguments.model ? first.path().string() : "built-in",
         candidate_of(arguments, first));
  for (const std::string_view recipe :
       arguments.model ? std::span<const std::string_view>() : sweep_recipes()) {
    const std::vector<std::string_view> words = split(recipe, " ");
    const AnyModel model(make_seeded_model({words.begin(), words.end()}, scratch.path()));
    const std::string name = fmt::format("make-model {}", recipe);
    // The options suit the first model, but may need blocks or layers that this one lacks.
    std::optional<RunSpec> spec;
    try {
      require_within(judge_options_of(arguments).filter, model);
      spec = run_spec_of(arguments, model);
      spec->cache.validate(model.for_backends().config());
    } catch (const Error& error) {
      sweep.add_note(fmt::format("not swept: {}: {}", name, error.what()));
      continue;
    }
    run_on(model, name, *spec);
  }
  return publish(arguments, std::move(sweep).finish());
}

int check_command(const Arguments& arguments) {
  JudgeOptions options = judge_options_of(arguments);
  options.measures_effect = true;
  if (is_file_of_replies(arguments.trace.value())) return check_saved_replies(arguments, options);
  TraceWithModel given(*arguments.trace, arguments);
  if (arguments.earlier_trace) {
    Arguments of_earlier = arguments;
    of_earlier.model = given.model->path();
    given.trace = one_after_the_other(TraceWithModel(*arguments.earlier_trace, of_earlier).trace,
                                      std::move(given.trace));
  }
  if (!given.calls && !SourceFiles{arguments.images, arguments.audio}.empty())
    throw Error(
        "trace '{}' has no pixels or features that --image or --audio could be the source of",
        given.trace->name);
  reports::Verdict verdict =
      check(*given.trace, *given.model, options, input_of(arguments, *given.model));
  if (given.calls) {
    judge_preprocessing(*given.calls, *given.trace, {arguments.images, arguments.audio},
                        arguments.model_options.trusts_remote_code, verdict);
  }
  warn_past_context(given.model->context(), given.trace->timeline.longest());
  return publish(arguments, std::move(verdict));
}

int repro_command(const Arguments& arguments) {
  const JudgeOptions options = judge_options_of(arguments);
  const TraceWithModel given(arguments.trace.value(), arguments);
  const auto site =
      arguments.site
          ? std::optional(
                given.model->sites(given.trace->timeline.longest()).parse(*arguments.site))
          : std::nullopt;
  const reports::Finding finding =
      write_repro(*given.trace, *given.model, options, site, arguments.output.value());
  fmt::print("Wrote {}: {}, step {}\n", reports::printable(*arguments.output),
             reports::name_of(finding.place), finding.step);
  return 0;
}

int diff_command(const Arguments& arguments) {
  DiffOptions options{judge_options_of(arguments), nullptr, arguments.allow_different_weights,
                      arguments.model_options};
  if (arguments.exact) options.judge.limits = Limits{};
  if (arguments.rtol || arguments.atol) {
    options.judge.limits = {Limits::Kind::Tolerance, arguments.rtol.value_or(0),
                            arguments.atol.value_or(0)};
  }
  if (holds_calls(arguments.trace.value())) {
    const auto expected = open_trace(arguments.expected.value());
    options.is_of_calls = true;
    // A recorder names its files by the model's modules. Any other dump has the golden's names.
    if (fs::exists(fs::path(*arguments.trace) / "step0" / "call.json"))
      return publish(arguments,
                     diff(*expected, *TraceWithModel(*arguments.trace, arguments).trace, options));
    KnownSites known = sites_of(*expected);
    known.needs_tokens = false;
    const auto actual =
        open_trace(*arguments.trace, [&](const TraceInfo&, size_t) { return known; });
    return publish(arguments, diff(*expected, *actual, options));
  }
  std::optional<AnyModel> model;
  if (arguments.model) options.model = &model.emplace(*arguments.model, arguments.model_options);
  const auto expected = model ? open_trace(arguments.expected.value(), *model)
                              : open_trace(arguments.expected.value());
  const auto actual = open_paired(arguments.trace.value(), arguments, [&] {
    return model ? open_trace(*arguments.trace, *model) : open_trace(*arguments.trace, *expected);
  });
  if (!expected->loose.empty())
    throw Error("trace '{}' has tensors of its own names; `lockstep export` pairs them",
                expected->name);
  return publish(arguments, diff(*expected, *actual, options));
}

int diff_models_command(const Arguments& arguments) {
  const reports::ModelComparison comparison =
      diff_models(arguments.source_model.value(), arguments.model.value(),
                  arguments.model_options.adapter, arguments.model_options.files,
                  arguments.model_options.trusts_remote_code, threads_of(arguments));
  if (comparison.differences.empty() && !comparison.gaps.empty() && !arguments.judge.allow_partial)
    throw Error("{}; the rest agrees, and --allow-partial excuses that", comparison.gaps.front());
  return publish(arguments, comparison);
}

}  // namespace lockstep::cli
