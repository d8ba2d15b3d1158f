#pragma once

#include "harness/options/arguments.hpp"
#include "harness/synth/random_model.hpp"

// Each returns the exit status, and throws when it cannot do its job.
namespace lockstep::cli {

using Command = int (*)(const Arguments&);

// Returns the command to run, or null after printing help or the version. Throws on bad usage.
Command parse_command_line(const std::vector<std::string>& words, Arguments& arguments);

int verify_command(const Arguments& arguments);
int check_command(const Arguments& arguments);
int repro_command(const Arguments& arguments);
int bisect_command(const Arguments& arguments);
int golden_command(const Arguments& arguments);
int gate_command(const Arguments& arguments);
int report_command(const Arguments& arguments);
int diff_command(const Arguments& arguments);
int diff_models_command(const Arguments& arguments);
int invariants_command(const Arguments& arguments);
int sweep_command(const Arguments& arguments);
int cache_report_command(const Arguments& arguments);
int bench_command(const Arguments& arguments);
int trace_command(const Arguments& arguments);
int generate_command(const Arguments& arguments);
int tokenize_command(const Arguments& arguments);
int describe_command(const Arguments& arguments);
int export_command(const Arguments& arguments);
int faults_command(const Arguments& arguments);
int show_command(const Arguments& arguments);
int make_model_command(const Arguments& arguments);

// Writes the model without a word, and returns its recipe and format.
std::pair<ModelRecipe, ModelFormat> make_model(const Arguments& arguments);
// The same in `folder`, from words of make-model's command line. Returns its path.
std::filesystem::path make_seeded_model(std::vector<std::string> words,
                                        const std::filesystem::path& folder);

}  // namespace lockstep::cli
