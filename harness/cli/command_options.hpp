#pragma once

#include "harness/cli/option_groups.hpp"
#include "model/family.hpp"

namespace lockstep::cli {

// Each method declares the options of the command that it is named after.
class Options : public OptionGroups {
 public:
  using OptionGroups::OptionGroups;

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

  void diff_models() {
    text("A", a_.source_model, "The source model")->required();
    text("B", a_.model, "Its conversion")->required();
    adapter("A PEFT LoRA adapter on A, which is merged in B");
    partial("Excuse what cannot be compared");
    trust();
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
};

}  // namespace lockstep::cli
