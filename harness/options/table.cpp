#include "base/named.hpp"
#include "harness/options/option.hpp"
#include "harness/options/stores.hpp"
#include "model/family.hpp"

namespace lockstep {
namespace {

using A = Arguments;
using J = JudgeOptions;
using K = MixedCacheArguments;
using M = ModelArguments;
using P = PairingOptions;
using S = SpecOptions;

template <auto Member>
constexpr Store to_judge = into<&A::judge, Member>;
template <auto Member>
constexpr Store to_mixed = into<&A::mixed, Member>;
template <auto Member>
constexpr Store to_make = into<&A::make, Member>;
template <auto Member>
constexpr Store to_pairing = into<&A::pairing, Member>;
template <auto Member>
constexpr Store to_spec = into<&A::model_options, Member>;

std::string cache_name(std::string_view text) { return std::string(parse_cache(text).name()); }
const Profile* profile_named(std::string_view name) {
  return &require_named(profiles(), name, "profile");
}

void add_setting(Arguments& arguments, const std::string& option, const std::string& text) {
  std::string& numerics = arguments.judge.numerics;
  numerics = concerning(option, [&] { return numerics_from_words({text}, numerics); });
}

void add_scheme(Arguments& arguments, const std::string& option, const std::string& text) {
  std::string& numerics = arguments.judge.numerics;
  numerics = numerics_from_words({option.substr(2) + "=" + text}, numerics);
}

std::vector<Option> list_options() {
  const std::string testing = "verify invariants bisect sweep";
  const std::string running = testing + " trace cache-report generate";
  const std::string replaying = testing + " check diff repro";
  const std::string reporting = testing + " check diff gate report";
  const std::string feeding = "verify invariants bisect trace golden cache-report generate";
  const std::string reading = feeding + " check tokenize";
  const std::string modelled = running + " check diff repro golden bench export show tokenize";
  const std::string any_model = "GGUF file, or Hugging Face folder or cached id";
  // clang-format off
  return {
    // What a command works on, and what it writes.
    {"MODEL", "", "trace golden cache-report bench generate tokenize", into<&A::model>, any_model,
     {.is_required = true}},
    {"MODEL", "", "verify invariants bisect", into<&A::model>, any_model + " (default: built-in)"},
    {"MODEL", "", "sweep", into<&A::model>, any_model + " (default: several built-in ones)"},
    {"MODEL", "", "describe", into<&A::model>,
     "Hugging Face folder or cached id; its config.json is enough", {.is_required = true}},
    {"A", "", "diff-models", into<&A::source_model>, "The source model", {.is_required = true}},
    {"B", "", "diff-models", into<&A::model>, "Its conversion", {.is_required = true}},
    {"TRACE", "", "check", into<&A::trace>, "An HDF5 trace, a dump folder, or replies in JSON Lines",
     {.is_required = true}},
    {"TRACE", "", "repro export show", into<&A::trace>, "An HDF5 trace or a dump folder",
     {.is_required = true}},
    {"EXPECTED", "", "diff", into<&A::expected>, "The trace that is right", {.is_required = true}},
    {"ACTUAL", "", "diff", into<&A::trace>, "The HDF5 trace or dump folder to judge",
     {.is_required = true}},
    {"SITE", "", "repro", into<&A::site>,
     "Such as layers/3/q_rope (default: the first that diverges)"},
    {"SITE", "", "show", into<&A::site>, "Such as logits or layers/3/q_rope"},
    {"MANIFEST", "", "gate", into<&A::manifest>, "A TOML file of cases", {.is_required = true}},
    {"VERDICT", "", "report", into<&A::verdicts>, "Files that --json wrote",
     {.is_required = true}},
    {"FAULT", "", "faults", into<&A::fault>, "Describe this one in full"},
    {"-o,--output", "FILE.h5", "trace golden", into<&A::output>, "The trace to write",
     {.is_required = true}},
    {"-o,--output", "DIR", "repro", into<&A::output>, "The new folder to write",
     {.is_required = true}},
    {"-o,--output", "FILE.json", "describe", into<&A::output>, "The graph to write",
     {.is_required = true}},
    {"-o,--output", "PATH", "export", into<&A::output>, "A .h5 file, or else a new dump folder",
     {.is_required = true}},
    {"OUTPUT,-o,--output", "PATH", "make-model", into<&A::output>,
     "A .gguf file, or else a new folder", {.is_required = true}},
    {"--out", "DIR", "verify", into<&A::output>,
     "Keep reference.h5 and candidate.h5, or a server's replies.jsonl, in this folder"},
    {"--model", "MODEL", "check repro diff export show", into<&A::model>,
     "The trace's model (default: the one that it records)"},
    // The input.
    {"--prompt", "TEXT", reading, into<&A::prompt>, "The input, as text",
     {.manifest = "inputs", .manual = "commands.md#input"}},
    {"--prompt-file", "FILE", reading, into<&A::prompt_file>, "The input, from a UTF-8 file",
     {.manifest = "inputs", .manual = "commands.md#input"}},
    {"--tokens", "1,2,3", reading, into<&A::tokens>, "The input, as ids",
     {.manifest = "inputs", .is_a_list = true, .manual = "commands.md#input"}},
    {"--tokens-file", "FILE", reading, into<&A::tokens_file>, "The input, from a file of ids",
     {.manifest = "inputs", .manual = "commands.md#input"}},
    {"-n", "N", feeding, into<&A::generated>, "Add N tokens, chosen greedily",
     {.manifest = "inputs", .key = "generate", .manual = "commands.md#input"}},
    {"--steps", "28,10,1", feeding, into<&A::steps>,
     "Rows in each forward call; the last size repeats",
     {.manifest = "inputs", .is_a_list = true, .manual = "commands.md#input"}},
    {"--max-tokens", "N", "sweep", into<&A::max_tokens>,
     "The longest context (default: 520, or past the model's window)",
     {.manifest = "inputs", .manual = "debugging.md#faults-at-the-edges-of-tiles"}},
    {"--max-tokens", "N", "describe", into<&A::max_tokens>,
     "The longest sequence that the graph serves (default: 1024)"},
    {"--after", "TRACE", "check", into<&A::earlier_trace>,
     "The dump of the node that ran the tokens before these",
     {.manual = "batches.md#batches"}},
    {"--image", "FILE", "check verify golden", into<&A::images>,
     "An image file that the model is given, so that its preprocessing is judged too; may be repeated",
     {.manifest = "inputs", .manual = "beyond-text.md#preprocessing"}},
    {"--audio", "FILE", "check verify golden", into<&A::audio>,
     "The same for a sound file; may be repeated",
     {.manifest = "inputs", .manual = "beyond-text.md#preprocessing"}},
    {"--prompts-file", "FILE", "check", into<&A::prompts_file>,
     "The ids that each sequence must start with, a line for each",
     {.manual = "batches.md#batches"}},
    // Who computes.
    {"--backend", "NAME", running + " bench", into<&A::backend>, "reference, avx, cuda or auto",
     {.manual = "commands.md#who-computes"}},
    {"--isa", "NAME", running + " bench", into<&A::isa>,
     "The avx backend's kernels: avx512-vnni, avx512, avx2, neon-dotprod, neon, portable or "
     "auto (default: $LOCKSTEP_ISA)",
     {.variable = "LOCKSTEP_ISA", .manual = "commands.md#who-computes"}},
    {"--inject", "FAULT[=VALUE][@LAYER[:SITE]]", running, into<&A::injections>,
     "Plant one of those that `lockstep faults` lists; may be repeated",
     {.manual = "debugging.md#planting-faults"}},
    {"--run", "COMMAND", testing, into<&A::command>,
     "Your own engine, which fills the folder $LOCKSTEP_DUMP",
     {.excludes = "--backend", .manual = "your-engine.md#letting-lockstep-run-it"}},
    {"--url", "URL", "verify bisect", into<&A::url>,
     "A running server, judged by its replies; a key comes from $LOCKSTEP_API_KEY",
     {.excludes = "--backend --run --inject --steps", .manifest = "engines", .manual = "servers.md"}},
    {"--serve", "COMMAND", "verify bisect", into<&A::server_command>,
     "The same, but this serves $LOCKSTEP_MODEL on 127.0.0.1:$LOCKSTEP_PORT",
     {.excludes = "--backend --run --inject --steps --url", .manifest = "engines",
      .manual = "servers.md#finding-the-layer"}},
    {"--served-name", "NAME", "verify bisect", into<&A::served_name>,
     "Which of a server's models to judge", {.needs = "--url --serve", .manifest = "engines"}},
    {"--max-tokens", "N", "verify bisect", into<&A::max_tokens>,
     "The longest context to ask a server for (default: 272, or past the model's window)",
     {.needs = "--url --serve", .manual = "servers.md#what-it-asks"}},
    {"--timeout", "N", testing, into<&A::timeout>,
     "Seconds that the engine may take (default: 3600), or a server to start and for each reply "
     "(default: 600)", {.needs = "--run --url --serve", .manifest = "cases"}},
    {"--batches", "", testing, into<&A::takes_batches>,
     "The engine takes several sequences and rewinds, so ask it for those too",
     {.needs = "--run", .manifest = "cases", .manual = "batches.md#batches"}},
    {"--products", "NAME", running + " check repro diff golden", into<&A::products>,
     "How the reference multiplies: scalar, openblas, cublas or auto (default: "
     "$LOCKSTEP_PRODUCTS)",
     {.variable = "LOCKSTEP_PRODUCTS", .manual = "commands.md#who-computes"}},
    {"--threads", "N", running + " check repro diff golden gate bench diff-models make-model",
     into<&A::threads>, "Default: every core"},
    // How it rounds.
    {"--precision", "NAME", running + " check repro diff bench",
     parsed<parse_precision, &A::judge, &J::precision>,
     "f32, tf32, f16, bf16 or q8: used by a backend, or held to",
     {.manual = "commands.md#who-computes"}},
    {"--kv", "NAME", testing + " trace generate check repro diff bench",
     parsed<cache_name, &A::judge, &J::cache>,
     "The cache: f32, f16, bf16, q8_0, q4_0, fp8, fp8_e5m2 or mixed",
     {.manual = "quantised.md#the-kv-cache"}},
    {"--kv", "NAME", "cache-report", into<&A::caches>,
     "The caches to try, between commas (default: all)"},
    {"--kv-window", "N", running + " bench", to_mixed<&K::window>,
     "Latest tokens that a mixed cache keeps in f16 (default: 32)"},
    {"--kv-threshold", "N", running + " bench", to_mixed<&K::threshold>,
     "Length at which it starts to quantise (default: 64)"},
    {"--kv-group", "N", running + " bench", to_mixed<&K::group>,
     "Tokens that it quantises at once (default: 32)"},
    {"--kv-keys", "NAME", running + " bench", to_mixed<&K::keys>,
     "Type of old keys: f16, q8_0 (default) or q4_0"},
    {"--kv-values", "NAME", running + " bench", to_mixed<&K::values>,
     "Type of old values: f16, q8_0 or q4_0 (default)"},
    {"--kv-layers", "0-3,7", running + " bench", to_mixed<&K::layers>,
     "Layers that it quantises (default: all)"},
    {"--kv-budget", "X", running + " bench", to_mixed<&K::budget_mb>,
     "Megabytes; past 80% of them the window shrinks"},
    {"--profile", "NAME", replaying, parsed<profile_named, &A::judge, &J::profile>,
     "Hold the engine to a named set of numerics: " + list_names(profiles()),
     {.manifest = "cases", .manual = "method.md#numerics"}},
    {"--numerics", "SETTING[=VALUE]", replaying, {Store::Kind::Texts, add_setting},
     "Allow for one more way of rounding, such as flush_to_zero or split_k=8; may be repeated",
     {.manual = "method.md#numerics"}},
    {"--weights", "SCHEME", replaying, {Store::Kind::Text, add_scheme},
     "The engine quantises the weights as it loads them, such as to int8:channel",
     {.manifest = "cases", .manual = "quantised.md#schemes"}},
    {"--activations", "SCHEME", replaying, {Store::Kind::Text, add_scheme},
     "It quantises the inputs of products, such as to fp8:token; or none",
     {.manifest = "cases", .manual = "quantised.md#schemes"}},
    // What is judged.
    {"--layers", "0-3,7", replaying + " trace golden", into<&A::layers>, "Only these layers",
     {.manifest = "cases", .is_a_list = true, .manual = "commands.md#judging-a-part"}},
    {"--sites", "q_rope,logits", replaying + " trace golden", into<&A::sites>,
     "Only these sites; 'all' keeps scores at any length",
     {.manifest = "cases", .is_a_list = true, .manual = "commands.md#judging-a-part"}},
    {"--rows", "N", "check verify", into<&A::sampled_rows>,
     "Judge N random rows, each step's first and last, and those at powers of two",
     {.manual = "commands.md#judging-a-part"}},
    {"--seed", "N", "check verify bisect", into<&A::seed>,
     "Of those rows, or of the questions to a server (default: 0)",
     {.needs = "--rows --url --serve"}},
    {"--shard", "I/N", "check gate", into<&A::shard>,
     "Part I of N of the layers, or of a gate's cases, from 1; auto asks MPI or Slurm, and "
     "{shard} in a report's name becomes I", {.manual = "commands.md#judging-a-part"}},
    {"--allow-partial", "", replaying + " diff-models", to_judge<&J::allow_partial>,
     "Excuse what is missing, or cannot be compared", {.manual = "verdicts.md#gaps"}},
    {"--require-batch-invariance", "", "invariants", to_judge<&J::requires_batch_invariance>,
     "Fail if a sequence's bits depend on its neighbours", {.manual = "batches.md#batches"}},
    {"--qk-order", "NAME", replaying + " export show",
     parsed<parse_qk_order, &A::judge, &J::qk_order>, "Of the judged trace: interleaved or halves",
     {.needs = "--run", .manifest = "cases", .manual = "formats.md#sites"}},
    {"--match", "", replaying + " export show", to_pairing<&P::matches>,
     "Pair tensors of unknown names with the sites, by value", {.manual = "your-engine.md#your-own-tensor-names"}},
    {"--save-map", "FILE", replaying + " export show", to_pairing<&P::saved_map>,
     "Do that, and store the pairing"},
    {"--map", "FILE", replaying + " export show", to_pairing<&P::map>, "Use a stored pairing",
     {.excludes = "--match --save-map", .manifest = "cases"}},
    {"--exact", "", "diff", into<&A::exact>, "Require equal values",
     {.manual = "commands.md#diff"}},
    {"--rtol", "X", "diff", into<&A::rtol>,
     "Require abs(actual - expected) <= atol + rtol * abs(expected)", {.excludes = "--exact"}},
    {"--atol", "X", "diff", into<&A::atol>, "See --rtol", {.excludes = "--exact"}},
    {"--no-replay", "", "diff", turns_off<&A::judge, &J::replays>,
     "Judge by a golden's or the general limits, though the model is at hand",
     {.manual = "commands.md#diff"}},
    {"--allow-different-weights", "", "diff", into<&A::allow_different_weights>,
     "Report drift between two sets of weights, judged only by the limits given",
     {.manual = "commands.md#diff"}},
    // The model's graph.
    {"--spec", "NAME", modelled, parsed<parse_spec, &A::model_options, &S::spec>,
     "Where the graph comes from: builtin, transformers, engine or auto (default)",
     {.manifest = "models", .manual = "models.md#any-other-model"}},
    {"--graph", "FILE", modelled, to_spec<&S::graph>,
     "A graph that `describe` or lockstep-llama wrote; it needs no Python",
     {.manifest = "models", .manual = "models.md#any-other-model"}},
    {"--adapter", "DIR", modelled + " diff-models", to_spec<&S::adapter>,
     "A PEFT LoRA adapter on the model; in diff-models, one on A that is merged in B",
     {.manifest = "models", .manual = "quantised.md#adapters"}},
    {"--trust-remote-code", "", modelled + " describe diff-models", to_spec<&S::trusts_remote_code>,
     "Let transformers run the Python in the model's folder",
     {.manifest = "models", .manual = "models.md#any-other-model"}},
    {"--allow-unknown-settings", "", modelled + " diff-models",
     into<&A::model_options, &S::files, &ModelOptions::allows_unknown_settings>,
     "Run a GGUF file without the settings that Lockstep does not know",
     {.manual = "models.md#built-in-families"}},
    // Reports and files.
    {"-v,--verbose", "", reporting, into<&A::is_verbose>,
     "Print the whole verdict: the evidence, a map of the sites, and what was judged"},
    {"--json", "FILE", reporting + " cache-report bench diff-models faults",
     parsed_report<&A::json>, "Write the verdict as JSON; - is standard output",
     {.manual = "verdicts.md#reports"}},
    {"--junit", "FILE", reporting, parsed_report<&A::junit>,
     "Write JUnit XML; - is standard output"},
    {"--markdown", "FILE", reporting, parsed_report<&A::markdown>,
     "Write Markdown, for a job summary; - is standard output"},
    {"--html", "FILE", reporting, parsed_report<&A::html>,
     "Write one self-contained page; - is standard output"},
    {"--git", "", reporting, into<&A::for_git>,
     "For `git bisect run`: exit with 125, not 2, if nothing can be judged",
     {.manual = "debugging.md#a-smaller-input"}},
    {"--float64", "", "trace export", into<&A::float64>, "Store values as float64"},
    {"--compress", "", "golden export", into<&A::compressed>, "Store values with gzip"},
    {"--last-logits", "", "golden", into<&A::last_logits>, "Keep the logits of the last row only"},
    {"--update", "", "gate", into<&A::updates>, "Rewrite the goldens first, and say what moved",
     {.manual = "ci.md#a-gate"}},
    // Of single commands.
    {"--rows", "RANGE", "show", into<&A::shown_rows>, "Rows to print, such as 28-31"},
    {"--heads", "RANGE", "show", into<&A::shown_heads>, "Heads to print"},
    {"--columns", "RANGE", "show", into<&A::shown_columns>, "Columns to print"},
    {"--ids", "", "generate", into<&A::ids>, "Print the input and new ids instead of text"},
    {"--prefill", "N", "bench", into<&A::prefill>, "Tokens to time in one call (default: 256)"},
    {"--decode", "N", "bench", into<&A::decode>, "Tokens to time one by one (default: 32)"},
    {"--depth", "N", "bench", into<&A::depth>, "Tokens in the cache before either (default: 0)"},
    {"--repeats", "N", "bench", into<&A::repeats>,
     "Runs of each, after one to warm up (default: 5)"},
    {"--format", "NAME", "make-model", to_make<&M::format>,
     "gguf or hf (default: by OUTPUT's name)"},
    {"--shape", "NAME", "make-model", to_make<&M::shape>,
     "tiny (default), 135m, 1b or 8b; the sizes below change it"},
    {"--family", "NAME", "make-model", to_make<&M::family>, list_names(families())},
    {"--type", "NAME", "make-model", to_make<&M::type>,
     "Of the weights: " + list_names(backend_types)},
    {"--seed", "N", "make-model", to_make<&M::seed>, "Default: 0"},
    {"--layers", "N", "make-model", to_make<&M::layers>, "Number of layers"},
    {"--hidden", "N", "make-model", to_make<&M::hidden>, "Width of the residual stream"},
    {"--ffn", "N", "make-model", to_make<&M::ffn>, "Width of the feed-forward block"},
    {"--heads", "N", "make-model", to_make<&M::heads>, "Number of query heads"},
    {"--kv-heads", "N", "make-model", to_make<&M::kv_heads>, "Number of key and value heads"},
    {"--head-dim", "N", "make-model", to_make<&M::head_dim>, "Default: hidden / heads"},
    {"--vocab", "N", "make-model", to_make<&M::vocab>, "From 260 up the model gets a tokenizer"},
    {"--context", "N", "make-model", to_make<&M::context>, "The context length to declare"},
    {"--rope-theta", "X", "make-model", to_make<&M::rope_theta>, "RoPE base"},
    {"--rope-scaling", "NAME", "make-model", to_make<&M::rope_scaling>,
     "none, linear, llama3 or yarn"},
    {"--rope-factor", "X", "make-model", to_make<&M::rope_factor>, "Of the scaling (default: 8)"},
    {"--original-context", "N", "make-model", to_make<&M::original_context>,
     "For llama3 and yarn (default: context / factor)"},
    {"--rotated", "N", "make-model", to_make<&M::rotated>, "Columns of a head that RoPE turns"},
    {"--window", "N", "make-model", to_make<&M::window>,
     "Sliding window (default: 16 for Gemma, else none)"},
    {"--score-cap", "X", "make-model", to_make<&M::score_cap>, "Soft cap on attention scores"},
    {"--logit-cap", "X", "make-model", to_make<&M::logit_cap>, "Soft cap on logits"},
    {"--biases", "", "make-model", to_make<&M::biases>, "Give a Llama's projections biases"},
    {"--norm-eps", "X", "make-model", to_make<&M::norm_eps>, "Norm epsilon"},
    {"--embed-spread", "X", "make-model", to_make<&M::embed_spread>,
     "Of the embedding's values (default: 0.1)"},
    {"--qk-spread", "X", "make-model", to_make<&M::qk_spread>, "Of Q and K (default: 1.3)"},
    {"--shards", "N", "make-model", to_make<&M::shards>, "Safetensors files in a folder"},
    {"--tied", "", "make-model", to_make<&M::tied>, "Use the embedding as output matrix"},
    {"--untied", "", "make-model", turns_off<&A::make, &M::tied>,
     "Give the output a matrix of its own"},
  };
  // clang-format on
}

}  // namespace

const std::vector<Option>& option_table() {
  static const std::vector<Option> table = list_options();
  return table;
}

}  // namespace lockstep
