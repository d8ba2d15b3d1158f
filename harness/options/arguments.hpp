#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "harness/judge/options.hpp"
#include "harness/run/pair_up.hpp"
#include "model/model_files.hpp"

namespace lockstep {

// Only what the user gave is set; the rest comes from `shape`.
struct ModelArguments {
  std::string shape = "tiny";
  std::string family = "llama";
  std::string type = "f32";
  std::string rope_scaling = "none";
  std::optional<std::string> format;
  std::optional<size_t> layers, hidden, ffn, heads, kv_heads, head_dim, vocab, context;
  std::optional<size_t> window, rotated, original_context;
  std::optional<float> rope_theta, rope_factor, norm_eps, score_cap, logit_cap, embed_spread,
      qk_spread;
  bool biases = false;
  std::optional<bool> tied;
  uint64_t seed = 0;
  size_t shards = 1;
};

struct MixedCacheArguments {
  std::optional<size_t> window, threshold, group;
  std::optional<std::string> keys, values, layers;
  std::optional<double> budget_mb;

  bool any() const { return window || threshold || group || keys || values || layers || budget_mb; }
};

// What a command line, or a table of a manifest, has said. A command reads the part that it
// accepts.
struct Arguments {
  // Of a command line: its command, and each option's name in the table with its value.
  std::string command_name;
  std::vector<std::pair<std::string, std::string>> typed;

  std::optional<std::string> model;
  std::optional<std::string> source_model;
  std::optional<std::string> trace;  // for diff, ACTUAL
  std::optional<std::string> earlier_trace;
  std::optional<std::string> expected;
  std::optional<std::string> site;
  std::optional<std::string> fault;
  std::optional<std::string> output;
  std::optional<std::string> manifest;
  std::vector<std::string> verdicts;
  std::optional<std::string> json, junit, markdown, html;
  std::optional<std::string> shard;
  std::optional<size_t> sampled_rows, seed;

  std::optional<std::string> prompt, prompt_file, tokens, tokens_file, prompts_file;
  std::vector<std::string> images, audio;
  std::optional<size_t> generated;
  std::string steps;
  std::optional<size_t> max_tokens;
  std::optional<size_t> prefill, decode, depth, repeats;

  std::string backend = "auto";
  std::string isa = "auto";
  std::string products = "auto";
  std::optional<size_t> threads;
  std::optional<std::string> command;
  std::optional<std::string> url, server_command, served_name;
  std::optional<size_t> timeout;
  std::optional<std::string> caches;  // to try, between commas
  MixedCacheArguments mixed;
  std::vector<std::string> injections;

  JudgeOptions judge;  // as far as one option decides a field
  std::string layers, sites;
  std::optional<double> rtol, atol;
  bool exact = false;
  bool takes_batches = false;
  SpecOptions model_options;
  PairingOptions pairing;
  bool allow_different_weights = false;
  bool float64 = false;
  bool compressed = false;
  bool last_logits = false;
  bool updates = false;
  bool for_git = false;
  bool is_verbose = false;
  bool ids = false;

  std::string shown_rows, shown_heads, shown_columns;
  ModelArguments make;
};

}  // namespace lockstep
