#include <CLI/CLI.hpp>

#include "base/named.hpp"
#include "harness/cli/commands.hpp"
#include "harness/options/option.hpp"

namespace lockstep::cli {
namespace {

// The headings of --help.
namespace heading {
constexpr const char* judging = "Judge an engine";
constexpr const char* digging = "Look into a divergence";
constexpr const char* gating = "Gate CI";
constexpr const char* models = "Work with models";
constexpr const char* running = "Record, run and measure";
}  // namespace heading

constexpr const char* examples = R"(Examples:
  lockstep verify --inject gqa-mapping@2       Find a planted fault; it needs no model
  lockstep verify model.gguf --url URL         Judge a running server by its replies
  lockstep check dump --model FOLDER           Judge what your engine recorded
  lockstep verify model.gguf --run ./engine    Run your engine and judge it
  lockstep gate gate.toml --junit gate.xml     Run a matrix of cases in CI
  lockstep COMMAND --help                      List a command's options

Exit status: 0 agreement, 1 divergence, 2 could not judge.)";

struct CommandInfo {
  const char* name;
  const char* heading;
  Command run;
  const char* summary;
  const char* example;
};

constexpr auto commands = std::to_array<CommandInfo>({
    {"check", heading::judging, check_command,
     "Judge the tensors that an engine recorded, or its saved replies",
     "run.h5 --model model.gguf"},
    {"verify", heading::judging, verify_command,
     "Run the reference beside an engine or a server, and judge it",
     "model.gguf --prompt 'Once upon a time' -n 8"},
    {"diff", heading::judging, diff_command, "Compare two traces", "expected.h5 actual.h5"},
    {"sweep", heading::judging, sweep_command, "Verify at many step sizes and context lengths",
     "model.gguf --run ./engine --max-tokens 130"},
    {"invariants", heading::judging, invariants_command,
     "Check that batching, resets, threads and recording change no result", "model.gguf --kv q8_0"},
    {"bisect", heading::digging, bisect_command,
     "Shrink a diverging input, or find a server's wrong layer",
     "model.gguf --prompt-file long.txt --run ./engine"},
    {"repro", heading::digging, repro_command,
     "Write the failing op's inputs and results as .npy files", "run.h5 -o case"},
    {"show", heading::digging, show_command, "List a trace, or look at one tensor",
     "run.h5 layers/3/q_rope --rows 0-2"},
    {"faults", heading::digging, faults_command, "List the faults that can be planted and named",
     "rope-theta"},
    {"gate", heading::gating, gate_command, "Run the cases of a manifest, for CI",
     "gate.toml --shard 1/4 --json shard1.json"},
    {"golden", heading::gating, golden_command,
     "Write a reference trace with the drift that correct engines may show",
     "model.gguf --prompt 'Once upon a time' --sites layer_out,logits -o golden.h5"},
    {"report", heading::gating, report_command, "Merge JSON verdicts, and write them in any format",
     "shard*.json --html report.html"},
    {"describe", heading::models, describe_command, "Write a model's graph, from transformers",
     "openai-community/gpt2 -o gpt2.json"},
    {"diff-models", heading::models, diff_models_command,
     "Compare a converted model with its source", "source-folder model.gguf"},
    {"make-model", heading::models, make_model_command, "Write a seeded random model",
     "-o model.gguf --layers 6 --type q8_0"},
    {"tokenize", heading::models, tokenize_command, "Print a prompt's ids",
     "model.gguf --prompt 'Once upon a time'"},
    {"trace", heading::running, trace_command, "Run one backend and record its tensors",
     "model.gguf --tokens 1,2,3 -o run.h5"},
    {"export", heading::running, export_command,
     "Turn a dump folder into an HDF5 trace, or the reverse", "dump -o run.h5"},
    {"generate", heading::running, generate_command, "Print the greedy continuation",
     "model.gguf --prompt 'Once upon a time' -n 64"},
    {"bench", heading::running, bench_command, "Time a backend's prefill and decode",
     "model.gguf --precision q8 --prefill 512 --depth 2048"},
    {"cache-report", heading::running, cache_report_command,
     "Measure what each kind of KV cache saves and costs", "model.gguf --prompt-file book.txt"},
});

CLI::Option* declare(const Option& option, CLI::App& command, Arguments& arguments) {
  const auto store = [&](const std::string& text) {
    option.store.set(arguments, option.name, text);
  };
  if (option.store.kind == Store::Kind::Flag)
    return command.add_flag_callback(
        option.name, [store] { store(""); }, option.help);
  if (option.store.kind != Store::Kind::Texts)
    return command.add_option_function<std::string>(option.name, store, option.help)
        ->type_name(option.value);
  const auto store_each = [store](const std::vector<std::string>& texts) {
    std::ranges::for_each(texts, store);
  };
  return command
      .add_option_function<std::vector<std::string>>(option.name, store_each, option.help)
      ->type_name(option.value)
      ->allow_extra_args(!option.name.starts_with('-'));
}

void declare_options(CLI::App& command, Arguments& arguments) {
  for (const Option& option : option_table()) {
    if (!option.is_of(command.get_name())) continue;
    CLI::Option* declared = declare(option, command, arguments)->required(option.rules.is_required);
    for (const std::string_view other : split(option.rules.excludes, " "))
      declared->excludes(std::string(other));
  }
}

// CLI11 can only require all of several options.
void require_needed_options(CLI::App& command) {
  for (const Option& option : option_table()) {
    if (option.rules.needs.empty() || !option.is_of(command.get_name()) ||
        command.count(option.name) == 0)
      continue;
    std::vector<std::string_view> others = split(option.rules.needs, " ");
    std::erase_if(others, [&](std::string_view other) {
      return command.get_option_no_throw(std::string(other)) == nullptr;
    });
    const auto is_given = [&](std::string_view other) {
      return command.count(std::string(other)) > 0;
    };
    if (!others.empty() && std::ranges::none_of(others, is_given))
      throw Error("{} requires {}", option.name, fmt::join(others, " or "));
  }
}

}  // namespace

Command parse_command_line(const std::vector<std::string>& words, Arguments& arguments) {
  CLI::App app("Finds where an LLM inference engine goes numerically wrong.", "lockstep");
  app.set_version_flag("--version", "lockstep " LOCKSTEP_VERSION);
  app.footer(examples);
  app.require_subcommand(0, 1);
  for (const CommandInfo& info : commands) {
    CLI::App* command = app.add_subcommand(info.name, info.summary)->group(info.heading);
    command->footer(fmt::format("Example: lockstep {} {}", info.name, info.example));
    declare_options(*command, arguments);
  }
  if (!words.empty() && !words[0].starts_with('-')) require_named(commands, words[0], "command");
  // CLI11's envname would let the commands that were not given overwrite a flag with the variable.
  for (const Option& option : option_table()) {
    const char* value =
        option.rules.variable != nullptr ? std::getenv(option.rules.variable) : nullptr;
    if (value != nullptr && *value != '\0') option.store.set(arguments, option.name, value);
  }
  try {
    app.parse(std::vector(words.rbegin(), words.rend()));
  } catch (const CLI::Success& request) {
    app.exit(request);
    return nullptr;
  }
  if (app.get_subcommands().empty())
    throw Error("name a command ({}), or try --help", list_names(commands));
  require_needed_options(*app.get_subcommands().front());
  return find_named(commands, app.get_subcommands().front()->get_name())->run;
}

}  // namespace lockstep::cli
