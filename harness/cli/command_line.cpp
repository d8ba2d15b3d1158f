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
constexpr const char* usual = "Usual options";
constexpr const char* other = "Other options";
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
  std::string_view usual_options = {};  // which its help lists first
};

constexpr auto commands = std::to_array<CommandInfo>({
    {"check", heading::judging, check_command,
     "Judge the tensors that an engine recorded, or its saved replies", "dump --model model.gguf",
     "--model --match --precision --image --html --json -v,--verbose"},
    {"verify", heading::judging, verify_command,
     "Run the reference beside an engine or a server, and judge it",
     "model.gguf --url http://127.0.0.1:8080",
     "--url --serve --run --prompt --precision --inject --html -v,--verbose"},
    {"diff", heading::judging, diff_command, "Compare two traces", "expected.h5 actual.h5",
     "--model --rtol --atol --exact --precision -v,--verbose"},
    {"sweep", heading::judging, sweep_command, "Verify at many step sizes and context lengths",
     "model.gguf --run ./engine --max-tokens 130", "--run --max-tokens --precision -v,--verbose"},
    {"invariants", heading::judging, invariants_command,
     "Check that batching, resets, threads and recording change no result", "model.gguf --kv q8_0",
     "--run --batches --prompt --precision --kv -v,--verbose"},
    {"bisect", heading::digging, bisect_command,
     "Shrink a diverging input, or find a server's wrong layer",
     "model.gguf --prompt-file long.txt --run ./engine",
     "--run --serve --prompt --prompt-file --git"},
    {"repro", heading::digging, repro_command,
     "Write the failing op's inputs and results as .npy files", "run.h5 -o case", "--model"},
    {"show", heading::digging, show_command, "List a trace, or look at one tensor",
     "run.h5 layers/3/q_rope --rows 0-2", "--rows --heads --columns"},
    {"faults", heading::digging, faults_command, "List the faults that can be planted and named",
     "rope-theta", "--json"},
    {"gate", heading::gating, gate_command, "Run the cases of a manifest, for CI",
     "gate.toml --shard 1/4 --json shard1.json", "--update --shard --junit --html -v,--verbose"},
    {"golden", heading::gating, golden_command,
     "Write a reference trace with the drift that correct engines may show",
     "model.gguf --prompt 'Once upon a time' --sites layer_out,logits -o golden.h5",
     "--prompt --tokens --sites --last-logits --compress"},
    {"report", heading::gating, report_command, "Merge JSON verdicts, and write them in any format",
     "shard*.json --html report.html", "--html --junit --markdown -v,--verbose"},
    {"describe", heading::models, describe_command, "Write a model's graph, from transformers",
     "openai-community/gpt2 -o gpt2.json", "--max-tokens"},
    {"diff-models", heading::models, diff_models_command,
     "Compare a converted model with its source", "source-folder model.gguf",
     "--adapter --allow-partial"},
    {"make-model", heading::models, make_model_command, "Write a seeded random model",
     "-o model.gguf --layers 6 --type q8_0", "--shape --family --type --layers --seed"},
    {"tokenize", heading::models, tokenize_command, "Print a prompt's ids",
     "model.gguf --prompt 'Once upon a time'", "--prompt --prompt-file"},
    {"trace", heading::running, trace_command, "Run one backend and record its tensors",
     "model.gguf --tokens 1,2,3 -o run.h5", "--prompt --tokens --precision --sites --inject"},
    {"export", heading::running, export_command,
     "Turn a dump folder into an HDF5 trace, or the reverse", "dump -o run.h5",
     "--model --compress"},
    {"generate", heading::running, generate_command, "Print the greedy continuation",
     "model.gguf --prompt 'Once upon a time' -n 64", "--prompt -n --ids"},
    {"bench", heading::running, bench_command, "Time a backend's prefill and decode",
     "model.gguf --precision q8 --prefill 512 --depth 2048",
     "--precision --prefill --decode --depth"},
    {"cache-report", heading::running, cache_report_command,
     "Measure what each kind of KV cache saves and costs", "model.gguf --prompt-file book.txt",
     "--prompt-file --kv"},
});

CLI::Option* declare(const Option& option, CLI::App& command, Arguments& arguments) {
  const auto store = [&](const std::string& text) {
    option.store.set(arguments, option.name, text);
    arguments.typed.emplace_back(option.name, text);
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

void declare_options(const CommandInfo& info, CLI::App& command, Arguments& arguments) {
  // Help lists the groups in the order of their first options.
  command.get_help_ptr()->group(heading::usual);
  for (const Option& option : option_table()) {
    if (!option.is_of(info.name)) continue;
    const bool is_usual = option.rules.is_required || !option.name.starts_with('-') ||
                          is_among(option.name, info.usual_options);
    CLI::Option* declared = declare(option, command, arguments)->required(option.rules.is_required);
    declared->group(is_usual ? heading::usual : heading::other);
    for (const std::string_view other : split(option.rules.excludes, " "))
      declared->excludes(std::string(other));
  }
}

// CLI11's own help lists what each option excludes, and has no place for an example at its top.
class Help : public CLI::Formatter {
 public:
  explicit Help(const CommandInfo& info)
      : example_(fmt::format("Example: lockstep {} {}\n", info.name, info.example)) {}

  std::string make_usage(const CLI::App* app, std::string name) const override {
    return Formatter::make_usage(app, name) + example_;
  }
  std::string make_option_opts(const CLI::Option* option) const override {
    return option->get_type_name().empty() ? "" : " " + option->get_type_name();
  }

 private:
  std::string example_;
};

[[noreturn]] void refuse_usage(const CLI::App& command, const CLI::ParseError& error) {
  const std::string& name = command.get_name();
  const std::vector<std::string> extras = command.remaining();
  const auto unknown =
      std::ranges::find_if(extras, [](const std::string& word) { return word.starts_with("--"); });
  std::vector<Choice<bool>> known;
  for (const CLI::Option* option : command.get_options()) {
    for (const std::string& one : option->get_lnames()) known.push_back({one, true});
  }
  if (unknown != extras.end() && dynamic_cast<const CLI::ExtrasError*>(&error) != nullptr) {
    throw Error("{} has no option {}; did you mean --{}? `lockstep {} --help` lists them", name,
                *unknown, nearest_name(known, unknown->substr(2, unknown->find('=') - 2)), name);
  }
  throw Error("{}; try `lockstep {} --help`, or for example: lockstep {} {}", error.what(), name,
              name, find_named(commands, name)->example);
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
    command->footer("")->formatter(std::make_shared<Help>(info));
    declare_options(info, *command, arguments);
  }
  if (!words.empty() && !words[0].starts_with('-') && find_named(commands, words[0]) == nullptr) {
    throw Error("unknown command '{}'; did you mean '{}'? `lockstep --help` lists them", words[0],
                nearest_name(commands, words[0]));
  }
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
  } catch (const CLI::ParseError& error) {
    if (!app.get_subcommands().empty()) refuse_usage(*app.get_subcommands().front(), error);
    throw Error("{}; try `lockstep --help`", error.what());
  }
  if (app.get_subcommands().empty())
    throw Error(
        "name a command; `lockstep --help` lists them, and `lockstep verify` needs no model");
  arguments.command_name = app.get_subcommands().front()->get_name();
  require_needed_options(*app.get_subcommands().front());
  return find_named(commands, arguments.command_name)->run;
}

}  // namespace lockstep::cli
