#include "harness/cli/resolve.hpp"

#include <omp.h>

#include <cmath>

#include "base/named.hpp"
#include "harness/cli/output.hpp"
#include "harness/cli/protect.hpp"
#include "harness/cli/shard_choice.hpp"
#include "harness/cublas/products.hpp"
#include "harness/run/backend_choice.hpp"

namespace lockstep::cli {
namespace {

const reference::Products* products_of(const Arguments& arguments) {
  using Source = const reference::Products* (*)();
  static const auto choices = std::to_array<Choice<Source>>(
      {{"scalar", [] { return &reference::scalar_products; }},
       {"openblas", []() -> const reference::Products* { return &quick_openblas_products; }},
       {"cublas", [] { return &cublas_products(); }},
       {"auto", []() -> const reference::Products* { return nullptr; }}});
  return require_named(choices, arguments.products, "--products").value();
}

std::vector<Token> read_input(const Arguments& a, const AnyModel& model) {
  if (a.prompt) return encode_prompt(*a.prompt, model);
  if (a.tokens) return parse_tokens(*a.tokens);
  const std::string path = a.prompt_file.value_or(a.tokens_file.value_or(""));
  return concerning(fmt::format("input '{}'", path), [&] {
    return a.prompt_file ? encode_prompt(read_text_file(path), model) : read_tokens_file(path);
  });
}

}  // namespace

size_t threads_of(const Arguments& arguments) {
  constexpr size_t most_threads = 1024;
  const size_t threads = arguments.threads.value_or(omp_get_max_threads());
  if (threads == 0 || threads > most_threads)
    throw Error("--threads must be 1 to {}", most_threads);
  return threads;
}

std::vector<Token> input_of(const Arguments& a, const AnyModel& model) {
  const auto given = std::ranges::count(std::array{a.prompt.has_value(), a.prompt_file.has_value(),
                                                   a.tokens.has_value(), a.tokens_file.has_value()},
                                        true);
  if (given == 0) return {};
  if (given > 1)
    throw Error("give only one of --prompt, --prompt-file, --tokens and --tokens-file");
  std::vector<Token> tokens = read_input(a, model);
  if (tokens.empty()) throw Error("the input is empty: there are no tokens");
  model.require_known(tokens);
  return tokens;
}

std::optional<CallInputs> call_inputs_of(const Arguments& arguments, const AnyModel& model) {
  const SourceFiles files{arguments.images, arguments.audio};
  if (files.empty() && !model.needs_calls()) return std::nullopt;
  if (arguments.prompt_file || arguments.tokens_file)
    throw Error("--prompt-file and --tokens-file are only for a decoder of text");
  return CallInputs{files, arguments.prompt, parse_tokens(arguments.tokens.value_or(""))};
}

Job job_of(const Arguments& arguments, const AnyModel& model, const RunSpec& spec) {
  std::vector<Token> tokens = input_of(arguments, model);
  // A mixed cache needs enough tokens to quantise several groups.
  if (tokens.empty()) {
    tokens = seeded_tokens(model.vocab(), spec.cache.mixed ? 200 : 40);
    if (any_needs(spec.injections, Needs::Bos)) tokens[0] = model.bos().value_or(tokens[0]);
  }
  Job job = plan_job(std::move(tokens), arguments.generated.value_or(0), arguments.steps);
  job.follows_reset = any_needs(spec.injections, Needs::Reset);
  return job;
}

CacheSpec cache_of(const Arguments& arguments, std::string_view name) {
  CacheSpec cache = parse_cache(name);
  if (!cache.mixed) return cache;
  const MixedCacheArguments& given = arguments.mixed;
  MixedCache& mixed = *cache.mixed;
  mixed.window = given.window.value_or(mixed.window);
  mixed.threshold = given.threshold.value_or(mixed.threshold);
  mixed.group = given.group.value_or(mixed.group);
  if (given.keys) mixed.keys = parse_cold_type(*given.keys);
  if (given.values) mixed.values = parse_cold_type(*given.values);
  mixed.layers = parse_layers(given.layers.value_or(""));
  constexpr double largest_budget_mb = 1e9;
  mixed.budget = static_cast<size_t>(
      std::ceil(std::min(given.budget_mb.value_or(0), largest_budget_mb) * 1e6));
  return cache;
}

RunSpec run_spec_of(const Arguments& arguments, const AnyModel& model) {
  RunSpec spec;
  spec.options = {arguments.judge.precision.value_or(Precision::F32), threads_of(arguments),
                  arguments.isa};
  spec.backend = parse_backend(arguments.backend).value_or(spec.backend);
  if (spec.backend == BackendKind::Reference && spec.options.precision > Precision::F32) {
    throw Error("the reference computes in f64, not {}", info(spec.options.precision).name);
  }
  if (arguments.command) {
    spec.external = {.command = *arguments.command,
                     .pairing = pairing_of(arguments),
                     .takes_batches = arguments.takes_batches};
  } else if (arguments.pairing.is_asked_for()) {
    throw Error("--match, --map and --save-map need --run");
  }
  if (arguments.timeout) spec.external->time_limit = std::chrono::seconds(*arguments.timeout);
  spec.cache = cache_of(arguments, arguments.judge.cache.value_or("f32"));
  if (arguments.mixed.any() && !spec.cache.mixed) throw Error("the --kv-* options need --kv mixed");
  if (const auto* products = products_of(arguments)) spec.products = products;
  for (const std::string& text : arguments.injections)
    spec.injections.push_back(parse_injection(text, model.for_backends().config()));
  return spec;
}

std::optional<std::string> settle_backend(RunSpec& spec, const Arguments& arguments,
                                          const AnyModel& model,
                                          const engine::SessionLimits& limits) {
  auto note = spec.external ? std::nullopt : choose_backend(spec, arguments.backend, model, limits);
  if (note) complain("note: " + *note);
  return note;
}

std::optional<servers::Target> target_of(const Arguments& arguments) {
  if (!arguments.url && !arguments.server_command) return std::nullopt;
  if (arguments.server_command == "") throw Error("the --serve command is empty");
  if (!arguments.model)
    throw Error("give the MODEL that the server runs, as in: lockstep verify model.gguf --url URL");
  servers::Target target{arguments.url.value_or(""), arguments.server_command.value_or(""),
                         arguments.served_name};
  if (arguments.timeout) target.limit = std::chrono::seconds(*arguments.timeout);
  return target;
}

servers::Wishes wishes_of(const Arguments& arguments, const AnyModel& model) {
  return {input_of(arguments, model), arguments.generated, arguments.max_tokens,
          arguments.seed.value_or(0)};
}

PairingOptions pairing_of(const Arguments& arguments) {
  PairingOptions pairing = arguments.pairing;
  if (pairing.saved_map) protect_from_report(arguments, *pairing.saved_map);
  pairing.qk_order = arguments.judge.qk_order;
  pairing.threads = threads_of(arguments);
  return pairing;
}

JudgeOptions judge_options_of(const Arguments& arguments) {
  JudgeOptions options = arguments.judge;
  options.filter = SiteFilter(arguments.layers, arguments.sites);
  options.products = products_of(arguments);
  options.leaves_gpu_alone = arguments.command || arguments.url;
  options.threads = threads_of(arguments);
  if (arguments.prompts_file) options.prompts = read_prompts_file(*arguments.prompts_file);
  if (arguments.sampled_rows)
    options.sample = {*arguments.sampled_rows, arguments.seed.value_or(0)};
  if (arguments.shard) options.shard = parse_shard(*arguments.shard);
  return options;
}

}  // namespace lockstep::cli
