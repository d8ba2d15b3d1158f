#include "harness/cli/arguments.hpp"

#include <CLI/CLI.hpp>

#include "engine/model/family.hpp"
#include "engine/model/named.hpp"
#include "engine/model/text.hpp"
#include "harness/cli/commands.hpp"
#include "harness/cli/output.hpp"
#include "harness/numerics/numerics.hpp"

namespace lockstep::cli {
namespace {

// Adds options to one command.
class Options {
 public:
  Options(CLI::App& command, Arguments& arguments) : command_(command), a_(arguments) {}

  void verify() {
    text("MODEL", a_.model, "GGUF file, or Hugging Face folder or cached id (default: built-in)");
    text("--out", a_.output, "Keep reference.h5 and candidate.h5 in this folder", "DIR");
    sample();
    input();
    engine();
    external_engine();
    judging();
  }

  void trace() {
    model();
    text("-o,--output", a_.output, "The trace to write", "FILE.h5")->required();
    input();
    engine();
    filter();
    command_.add_flag("--float64", a_.float64, "Store values as float64");
  }

  void check() {
    text("TRACE", a_.trace, "The HDF5 trace or dump folder to judge")->required();
    text("--model", a_.model, "Its model (default: the one that it records)", "MODEL");
    input();
    text("--after", a_.earlier_trace, "The dump of the node that ran the tokens before these",
         "TRACE");
    text("--prompts-file", a_.prompts_file,
         "The ids that each sequence must start with, a line for each", "FILE");
    shard("Judge part I of N of the layers");
    sample();
    numerics();
    judging();
    foreign_trace();
  }

  void repro() {
    text("TRACE", a_.trace, "The HDF5 trace or dump folder")->required();
    text("SITE", a_.site, "Such as layers/3/q_rope (default: the first that diverges)");
    text("-o,--output", a_.output, "The new folder to write", "DIR")->required();
    text("--model", a_.model, "Its model (default: the one that it records)", "MODEL");
    numerics();
    profile();
    filter();
    foreign_trace();
  }

  void diff() {
    text("EXPECTED", a_.expected, "The trace that is right")->required();
    text("ACTUAL", a_.trace, "The HDF5 trace or dump folder to judge")->required();
    text("--model", a_.model, "Replay with this model (default: the one recorded)", "MODEL");
    auto* exact = command_.add_flag("--exact", a_.exact, "Require equal values");
    real("--rtol", a_.rtol, "Require |actual - expected| <= atol + rtol |expected|")
        ->excludes(exact);
    real("--atol", a_.atol, "See --rtol")->excludes(exact);
    command_.add_flag("--no-replay", a_.no_replay,
                      "Judge by a golden's or the general limits, though the model is at hand");
    command_.add_flag("--allow-different-weights", a_.allow_different_weights,
                      "Report drift between two sets of weights, judged only by the limits given");
    numerics();
    judging();
    foreign_trace();
  }

  void golden() {
    model();
    text("-o,--output", a_.output, "The golden to write", "FILE.h5")->required();
    input();
    plan();
    filter();
    command_.add_flag("--last-logits", a_.last_logits, "Keep the logits of the last row only");
    compression();
    products();
  }

  void gate() {
    text("MANIFEST", a_.manifest, "A TOML file of cases")->required();
    command_.add_flag("--update", a_.updates, "Rewrite the goldens first, and say what moved");
    shard("Run part I of N of the cases");
    threads();
    verdict();
  }

  void report() {
    command_.add_option("VERDICT", a_.verdicts, "Files that --json wrote")->required();
    verdict();
  }

  void invariants() {
    bisect();
    command_.add_flag("--require-batch-invariance", a_.requires_batch_invariance,
                      "Fail if a sequence's bits depend on its neighbours");
  }

  void bisect() {
    text("MODEL", a_.model, "GGUF file, or Hugging Face folder or cached id (default: built-in)");
    input();
    engine();
    external_engine();
    judging();
  }

  void sweep() {
    text("MODEL", a_.model,
         "GGUF file, or Hugging Face folder or cached id (default: several built-in ones)");
    count("--max-tokens", a_.max_tokens,
          "The longest context (default: 520, or past the model's window)");
    computer();
    external_engine();
    judging();
  }

  void cache_report() {
    model();
    input();
    engine();
    command_.get_option("--kv")->description("The caches to try, between commas (default: all)");
    json();
  }

  void bench() {
    model();
    count("--prefill", a_.prefill, "Tokens to time in one call (default: 256)");
    count("--decode", a_.decode, "Tokens to time one by one (default: 32)");
    count("--depth", a_.depth, "Tokens in the cache before either (default: 0)");
    count("--repeats", a_.repeats, "Runs of each, after one to warm up (default: 5)");
    backend();
    rounding();
    threads();
    mixed_cache();
    json();
  }

  void describe() {
    text("MODEL", a_.model, "Hugging Face folder or cached id; its config.json is enough")
        ->required();
    text("-o,--output", a_.output, "The graph to write", "FILE.json")->required();
    count("--max-tokens", a_.max_tokens, "The longest sequence that it serves (default: 1024)");
    trust();
  }

  void spec() {
    option("--spec", "Where the graph comes from: builtin, transformers, engine or auto (default)",
           "NAME", [&target = a_.model_options.spec](const std::string& name) {
             target = parse_spec(name);
           });
    text("--graph", a_.model_options.graph,
         "A graph that `describe` or lockstep-llama wrote; it needs no Python", "FILE");
    adapter("A PEFT LoRA adapter on the model");
    trust();
  }

  void diff_models() {
    text("A", a_.source_model, "The source model")->required();
    text("B", a_.model, "Its conversion")->required();
    adapter("A PEFT LoRA adapter on A, which is merged in B");
    threads();
    json();
  }

  void export_trace() {
    text("TRACE", a_.trace, "An HDF5 trace or a dump folder")->required();
    text("-o,--output", a_.output, "A .h5 file, or else a new dump folder", "PATH")->required();
    compression();
    text("--model", a_.model, "Gives raw files their shapes", "MODEL");
    qk_order();
    pairing();
    command_.add_flag("--float64", a_.float64, "Store values as float64");
  }

  void faults() {
    text("FAULT", a_.fault, "Describe this one in full");
    json();
  }

  void show() {
    text("TRACE", a_.trace, "The trace to look at")->required();
    text("SITE", a_.site, "Such as logits or layers/3/q_rope");
    text("--rows", a_.shown_rows, "Rows to print, such as 28-31", "RANGE");
    text("--heads", a_.shown_heads, "Heads to print", "RANGE");
    text("--columns", a_.shown_columns, "Columns to print", "RANGE");
    text("--model", a_.model, "Its model (default: the one that it records)", "MODEL");
    qk_order();
    pairing();
  }

  void generate() {
    model();
    input();
    engine();
    command_.add_flag("--ids", a_.ids, "Print the input and new ids instead of text");
    command_.preparse_callback([arguments = &a_](size_t) { arguments->generated = 32; });
  }

  void tokenize() {
    model();
    input();
  }

  void make_model() {
    ModelArguments& make = a_.make;
    text("OUTPUT,-o,--output", a_.output, "A .gguf file, or else a new folder", "PATH")->required();
    text("--format", make.format, "gguf or hf (default: by OUTPUT's name)", "NAME");
    text("--shape", make.shape, "tiny (default), 135m, 1b or 8b; the sizes below change it",
         "NAME");
    text("--family", make.family, list_names(families()), "NAME");
    text("--type", make.type, "Of the weights: " + list_names(backend_types), "NAME");
    count("--seed", make.seed, "Default: 0");
    count("--layers", make.layers, "Number of layers");
    count("--hidden", make.hidden, "Width of the residual stream");
    count("--ffn", make.ffn, "Width of the feed-forward block");
    count("--heads", make.heads, "Number of query heads");
    count("--kv-heads", make.kv_heads, "Number of key and value heads");
    count("--head-dim", make.head_dim, "Default: hidden / heads");
    count("--vocab", make.vocab, "From 260 up the model gets a tokenizer");
    count("--context", make.context, "The context length to declare");
    real("--rope-theta", make.rope_theta, "RoPE base");
    text("--rope-scaling", make.rope_scaling, "none, linear, llama3 or yarn", "NAME");
    real("--rope-factor", make.rope_factor, "Of the scaling (default: 8)");
    count("--original-context", make.original_context,
          "For llama3 and yarn (default: context / factor)");
    count("--rotated", make.rotated, "Columns of a head that RoPE turns");
    count("--window", make.window, "Sliding window (default: 16 for Gemma, else none)");
    real("--score-cap", make.score_cap, "Soft cap on attention scores");
    real("--logit-cap", make.logit_cap, "Soft cap on logits");
    command_.add_flag("--biases", make.biases, "Give a Llama's projections biases");
    real("--norm-eps", make.norm_eps, "Norm epsilon");
    command_.add_flag_callback(
        "--tied", [&make] { make.tied = true; }, "Use the embedding as output matrix");
    command_.add_flag_callback(
        "--untied", [&make] { make.tied = false; }, "Give the output a matrix of its own");
    real("--embed-spread", make.embed_spread, "Of the embedding's values (default: 0.1)");
    real("--qk-spread", make.qk_spread, "Of Q and K (default: 1.3)");
    count("--shards", make.shards, "Safetensors files in a folder");
    threads();
  }

 private:
  void model() {
    text("MODEL", a_.model, "GGUF file, or Hugging Face folder or cached id")->required();
  }
  void trust() {
    command_.add_flag("--trust-remote-code", a_.model_options.trusts_remote_code,
                      "Let transformers run the Python in the model's folder");
  }
  void adapter(const std::string& help) {
    text("--adapter", a_.model_options.adapter, help, "DIR");
  }
  void threads() { count("--threads", a_.threads, "Default: every core"); }

  void shard(const std::string& help) {
    text("--shard", a_.shard,
         help + ", from 1; auto asks MPI or Slurm, and {shard} in a report's name becomes I",
         "I/N");
  }

  void sample() {
    auto* rows =
        count("--rows", a_.sampled_rows,
              "Judge N random rows, each step's first and last, and those at powers of two");
    count("--seed", a_.sample_seed, "Of those rows (default: 0)")->needs(rows);
  }

  void input() {
    text("--prompt", a_.prompt, "The input, as text", "TEXT");
    text("--prompt-file", a_.prompt_file, "The input, from a UTF-8 file", "FILE");
    text("--tokens", a_.tokens, "The input, as ids", "1,2,3");
    text("--tokens-file", a_.tokens_file, "The input, from a file of ids", "FILE");
  }

  void numerics() {
    rounding();
    products();
  }

  void rounding() {
    text("--precision", a_.precision, "f32, tf32, f16, bf16 or q8: used by a backend, or held to",
         "NAME");
    text("--kv", a_.cache, "The cache: f32, f16, bf16, q8_0, q4_0, fp8, fp8_e5m2 or mixed", "NAME");
  }

  void products() {
    text("--products", a_.products,
         "How the reference multiplies: scalar, openblas, cublas or auto (default: "
         "$LOCKSTEP_PRODUCTS)",
         "NAME");
    threads();
  }

  void plan() {
    count("-n", a_.generated, "Add N tokens, chosen greedily");
    text("--steps", a_.steps, "Rows in each forward call; the last size repeats", "28,10,1");
  }

  void backend() {
    text("--backend", a_.backend, "reference, avx, cuda or auto", "NAME");
    text("--isa", a_.isa,
         "The avx backend's kernels: avx512-vnni, avx512, avx2, portable or auto (default: "
         "$LOCKSTEP_ISA)",
         "NAME");
  }

  void engine() {
    plan();
    computer();
  }

  void computer() {
    backend();
    command_
        .add_option("--inject", a_.injections,
                    "Plant one of those that `lockstep faults` lists; may be repeated")
        ->type_name("FAULT[=VALUE][@LAYER[:SITE]]")
        ->allow_extra_args(false);
    numerics();
    mixed_cache();
  }

  void external_engine() {
    auto* run = text("--run", a_.command, "Your own engine, which fills the folder $LOCKSTEP_DUMP",
                     "COMMAND")
                    ->excludes("--backend");
    count("--timeout", a_.timeout, "Seconds that it may take (default: 3600)")->needs(run);
    command_
        .add_flag("--batches", a_.takes_batches,
                  "It takes several sequences and rewinds, so ask it for those too")
        ->needs(run);
    qk_order()->needs(run);
    pairing();
    partial();
  }

  void mixed_cache() {
    MixedCacheArguments& mixed = a_.mixed;
    count("--kv-window", mixed.window,
          "Latest tokens that a mixed cache keeps in f16 (default: 32)");
    count("--kv-threshold", mixed.threshold, "Length at which it starts to quantise (default: 64)");
    count("--kv-group", mixed.group, "Tokens that it quantises at once (default: 32)");
    text("--kv-keys", mixed.keys, "Type of old keys: f16, q8_0 (default) or q4_0", "NAME");
    text("--kv-values", mixed.values, "Type of old values: f16, q8_0 or q4_0 (default)", "NAME");
    text("--kv-layers", mixed.layers, "Layers that it quantises (default: all)", "0-3,7");
    real("--kv-budget", mixed.budget_mb, "Megabytes; past 80% of them the window shrinks");
  }

  void filter() {
    text("--layers", a_.layers, "Only these layers", "0-3,7");
    text("--sites", a_.sites, "Only these sites; 'all' keeps scores at any length",
         "q_rope,logits");
  }

  void profile() {
    text("--profile", a_.profile, "Hold it to a named set of numerics: " + list_names(profiles()),
         "NAME");
    command_
        .add_option("--numerics", a_.numerics,
                    "Allow for one more way of rounding, such as flush_to_zero or split_k=8; may "
                    "be repeated")
        ->type_name("SETTING[=VALUE]")
        ->allow_extra_args(false);
    text("--weights", a_.weights,
         "The engine quantises the weights as it loads them, such as to int8:channel", "SCHEME");
    text("--activations", a_.activations,
         "It quantises the inputs of products, such as to fp8:token; or none", "SCHEME");
  }

  void judging() {
    profile();
    filter();
    verdict();
  }

  void report_file(const ReportFormat& format) {
    option(format.flag, fmt::format("Write {}; - is standard output", format.content), "FILE",
           [&target = a_.*format.target, flag = format.flag](const std::string& file) {
             if (file.starts_with("--"))
               throw Error("{} needs a file name, or - for standard output", flag);
             target = file;
           });
  }

  void json() { report_file(report_formats().front()); }

  void verdict() {
    for (const ReportFormat& format : report_formats()) report_file(format);
    command_.add_flag("--git", a_.for_git,
                      "For `git bisect run`: exit with 125, not 2, if nothing can be judged");
  }

  void compression() { command_.add_flag("--compress", a_.compressed, "Store values with gzip"); }

  CLI::Option* qk_order() {
    return text("--qk-order", a_.qk_order, "Of the judged trace: interleaved or halves", "NAME");
  }
  void partial() {
    command_.add_flag("--allow-partial", a_.allow_partial, "Excuse missing sites and rows");
  }

  void foreign_trace() {
    qk_order();
    pairing();
    partial();
  }

  void pairing() {
    auto* match = command_.add_flag("--match", a_.pairing.matches,
                                    "Pair tensors of unknown names with the sites, by value");
    auto* save = text("--save-map", a_.pairing.saved_map, "Do that, and store the pairing", "FILE");
    text("--map", a_.pairing.map, "Use a stored pairing", "FILE")->excludes(match)->excludes(save);
  }

  // Through a callback, because CLI11 reads an empty value as "not given", and "010" as eight.
  template <typename Store>
  CLI::Option* option(const std::string& name, const std::string& help, const std::string& type,
                      const Store& store) {
    return command_.add_option_function<std::string>(name, store, help)->type_name(type);
  }

  template <typename Target>
  CLI::Option* text(const std::string& name, Target& target, const std::string& help,
                    const std::string& type = "") {
    return option(name, help, type, [&target](const std::string& value) { target = value; });
  }

  template <typename Target>
  CLI::Option* count(const std::string& name, Target& target, const std::string& help) {
    return option(name, help, "N",
                  [&target, name](const std::string& value) { target = parse_count(value, name); });
  }

  template <typename Real>
  CLI::Option* real(const std::string& name, std::optional<Real>& target, const std::string& help) {
    return option(name, help, "X", [&target, name](const std::string& value) {
      target = static_cast<Real>(parse_real(value, name));
      if (*target < 0) throw Error("{} cannot be negative", name);
    });
  }

  CLI::App& command_;
  Arguments& a_;
};

struct CommandInfo {
  const char* name;
  Command run;
  void (Options::*declare)();
  const char* summary;
  const char* example;
};

constexpr auto commands = std::to_array<CommandInfo>({
    {"verify", verify_command, &Options::verify,
     "Run the reference beside an optimised backend, and judge it",
     "model.gguf --prompt 'Once upon a time' -n 8"},
    {"trace", trace_command, &Options::trace, "Run one backend and record its tensors",
     "model.gguf --tokens 1,2,3 -o run.h5"},
    {"check", check_command, &Options::check, "Judge one trace by replay",
     "run.h5 --model model.gguf"},
    {"diff", diff_command, &Options::diff, "Compare two traces", "expected.h5 actual.h5"},
    {"golden", golden_command, &Options::golden,
     "Write a reference trace with the drift that correct engines may show",
     "model.gguf --prompt 'Once upon a time' --sites layer_out,logits -o golden.h5"},
    {"gate", gate_command, &Options::gate, "Run the cases of a manifest, for CI",
     "gate.toml --shard 1/4 --json shard1.json"},
    {"report", report_command, &Options::report,
     "Merge JSON verdicts, and write them in any format", "shard*.json --html report.html"},
    {"bisect", bisect_command, &Options::bisect, "Shrink a diverging input, and test the blame",
     "model.gguf --prompt-file long.txt --run ./engine"},
    {"repro", repro_command, &Options::repro,
     "Write the failing op's inputs and results as .npy files", "run.h5 -o case"},
    {"describe", describe_command, &Options::describe, "Write a model's graph, from transformers",
     "openai-community/gpt2 -o gpt2.json"},
    {"diff-models", diff_models_command, &Options::diff_models,
     "Compare a converted model with its source", "source-folder model.gguf"},
    {"invariants", invariants_command, &Options::invariants,
     "Check that batching, resets, threads and recording change no result", "model.gguf --kv q8_0"},
    {"sweep", sweep_command, &Options::sweep, "Verify at many step sizes and context lengths",
     "model.gguf --run ./engine --max-tokens 130"},
    {"cache-report", cache_report_command, &Options::cache_report,
     "Measure what each kind of KV cache saves and costs", "model.gguf --prompt-file book.txt"},
    {"bench", bench_command, &Options::bench, "Time a backend's prefill and decode",
     "model.gguf --precision q8 --prefill 512 --depth 2048"},
    {"faults", faults_command, &Options::faults, "List the faults that can be planted and named",
     "rope-theta"},
    {"show", show_command, &Options::show, "List a trace, or look at one tensor",
     "run.h5 layers/3/q_rope --rows 0-2"},
    {"export", export_command, &Options::export_trace,
     "Turn a dump folder into an HDF5 trace, or the reverse", "dump -o run.h5"},
    {"generate", generate_command, &Options::generate, "Print the greedy continuation",
     "model.gguf --prompt 'Once upon a time' -n 64"},
    {"tokenize", tokenize_command, &Options::tokenize, "Print a prompt's ids",
     "model.gguf --prompt 'Once upon a time'"},
    {"make-model", make_model_command, &Options::make_model, "Write a seeded random model",
     "-o model.gguf --layers 6 --type q8_0"},
});

}  // namespace

Command parse_command_line(const std::vector<std::string>& words, Arguments& arguments) {
  CLI::App app("Finds where an LLM inference engine goes numerically wrong.", "lockstep");
  app.set_version_flag("--version", "lockstep " LOCKSTEP_VERSION);
  app.footer("Exit status: 0 agreement, 1 divergence, 2 could not judge.");
  app.require_subcommand(0, 1);
  for (const CommandInfo& info : commands) {
    CLI::App* command = app.add_subcommand(info.name, info.summary);
    command->footer(fmt::format("Example: lockstep {} {}", info.name, info.example));
    (Options(*command, arguments).*info.declare)();
    const auto has = [&](const char* name) {
      return command->get_option_no_throw(name) != nullptr;
    };
    if (has("--trust-remote-code")) continue;
    if (has("MODEL") || has("--model")) Options(*command, arguments).spec();
    if (has("MODEL") || has("--model") || has("A")) {
      command->add_flag_callback(
          "--allow-unknown-settings",
          [&arguments] { arguments.model_options.files.allows_unknown_settings = true; },
          "Run a GGUF file without the settings that Lockstep does not know");
    }
  }
  if (!words.empty() && !words[0].starts_with('-')) require_named(commands, words[0], "command");
  // CLI11's envname would let the commands that were not given overwrite a flag with the variable.
  for (const auto& [variable, target] :
       {std::pair{"LOCKSTEP_ISA", &arguments.isa}, {"LOCKSTEP_PRODUCTS", &arguments.products}}) {
    if (const char* value = std::getenv(variable); value != nullptr && *value != '\0')
      *target = value;
  }
  try {
    app.parse(std::vector(words.rbegin(), words.rend()));
  } catch (const CLI::Success& request) {
    app.exit(request);
    return nullptr;
  }
  if (app.get_subcommands().empty())
    throw Error("name a command ({}), or try --help", list_names(commands));
  return find_named(commands, app.get_subcommands().front()->get_name())->run;
}

}  // namespace lockstep::cli
