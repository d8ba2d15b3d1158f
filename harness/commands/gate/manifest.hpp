#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "harness/commands/golden.hpp"
#include "harness/commands/preprocessing.hpp"
#include "harness/models/any_model.hpp"
#include "harness/servers/target.hpp"

// A gate's manifest as the list of its cases. docs/ci.md describes the file.
namespace lockstep::gate {

struct ModelSource {
  std::string name;
  std::string location;             // a path or a cached id; empty for a seeded model
  std::vector<std::string> recipe;  // arguments of make-model
  SpecOptions spec = {};
};

struct Input {
  std::string name;
  std::optional<std::string> prompt;
  std::vector<Token> tokens;
  size_t generated = 0;
  std::string steps;
  bool is_sweep = false;  // in place of all the above
  std::optional<size_t> max_tokens = {};
  SourceFiles files = {};
};

struct Golden {
  std::filesystem::path file;
  GoldenRecipe recipe;
};

struct Allowances {
  bool missing_sites = false;
  bool partial = false;
  bool unknown_settings = false;
  bool stale_golden = false;
  bool skipped = false;
};

struct Case {
  std::string name;
  ModelSource model;
  Input input;
  std::string backend;
  std::optional<std::string> command;     // if the backend is the user's engine
  std::optional<servers::Target> server;  // or a server
  std::optional<size_t> timeout;
  std::optional<std::filesystem::path> map;  // of that engine's own names
  JudgeOptions judging;                      // states its precision and cache
  std::optional<Golden> golden;
  bool replays = true;
  bool takes_batches = false;
  std::optional<double> max_kl;
  std::optional<double> max_mean_kl;
  std::optional<double> min_top1;
  Allowances allows;
};

struct Manifest {
  std::filesystem::path file;
  std::string id;  // a hash of its text, so that the shards of two versions are not merged
  std::vector<Case> cases;
};

// Throws, naming the line, on anything that it does not know.
Manifest read_manifest(const std::filesystem::path& file);

// The files of text and ids that it names, whether or not the rest of it is right.
std::vector<std::filesystem::path> input_files(const std::filesystem::path& manifest);

}  // namespace lockstep::gate
