#pragma once

#include <CLI/CLI.hpp>

#include "base/named.hpp"
#include "base/text.hpp"
#include "harness/cli/arguments.hpp"
#include "harness/cli/output.hpp"
#include "harness/numerics/numerics.hpp"

namespace lockstep::cli {

// Adds to one command the options that several commands share.
class OptionGroups {
 public:
  OptionGroups(CLI::App& command, Arguments& arguments) : command_(command), a_(arguments) {}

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

 protected:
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
         "The avx backend's kernels: avx512-vnni, avx512, avx2, neon-dotprod, neon, portable or "
         "auto (default: "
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
  void partial(const char* help = "Excuse missing sites and rows") {
    command_.add_flag("--allow-partial", a_.allow_partial, help);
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

}  // namespace lockstep::cli
