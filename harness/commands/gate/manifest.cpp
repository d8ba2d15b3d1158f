#include "harness/commands/gate/manifest.hpp"

#include <sstream>

#include "base/checksum.hpp"
#include "base/named.hpp"
#include "base/text.hpp"
#include "harness/commands/gate/toml_table.hpp"
#include "harness/commands/gate/toml_text.hpp"
#include "harness/options/option.hpp"
#include "harness/run/runner.hpp"

namespace lockstep::gate {
namespace {

namespace fs = std::filesystem;

constexpr size_t manifest_version = 1;
constexpr size_t most_cases = 100'000;

// The axes of the matrix, in the order of a case's name.
constexpr std::array axes = {"model", "input", "backend", "precision", "cache"};
using Choices = std::array<std::string, axes.size()>;

constexpr auto allowances =
    std::to_array<Choice<bool Allowances::*>>({{"missing-sites", &Allowances::missing_sites},
                                               {"partial", &Allowances::partial},
                                               {"unknown-settings", &Allowances::unknown_settings},
                                               {"stale-golden", &Allowances::stale_golden},
                                               {"skipped", &Allowances::skipped}});

template <typename Work>
auto at_line_of(const toml::node& node, const Work& work) {
  return concerning(fmt::format("line {}", Table::line_of(node)), work);
}

std::string as_json(const toml::table& table) {
  std::ostringstream text;
  text << toml::json_formatter(table);
  return text.str();
}

std::optional<std::string> text_for(const Option& option, Table& table) {
  const std::string key = option.key();
  if (table.node(key) == nullptr) return {};
  if (option.store.kind == Store::Kind::Flag)
    return *table.get<bool>(key) ? std::optional("") : std::nullopt;
  if (option.store.kind == Store::Kind::Count) return std::to_string(*table.get<size_t>(key));
  return option.rules.is_a_list ? table.joined(key) : table.get<std::string>(key);
}

// The keys of one kind of table that are options of the command line too.
Arguments read_options(Table& table, std::string_view kind, Arguments given = {}) {
  for (const Option& option : option_table()) {
    if (const auto text = option.rules.manifest == kind ? text_for(option, table) : std::nullopt)
      at_line_of(*table, [&] { option.store.set(given, option.name, *text); });
  }
  return given;
}

class Reader {
 public:
  Reader(const fs::path& file, const toml::table& root)
      : folder_(fs::absolute(file).parent_path()), root_(root) {}

  std::vector<Case> read() {
    const size_t version = root_.get<size_t>("version").value_or(manifest_version);
    if (version != manifest_version)
      throw Error("version {} is not supported; this release reads {}", version, manifest_version);
    for_each_named("models", [&](const std::string& name, const toml::node& node) {
      models_.push_back(read_model(name, node));
    });
    for_each_named("inputs", [&](const std::string& name, const toml::node& node) {
      inputs_.push_back(read_input(name, node));
    });
    for_each_named("engines", [&](const std::string& name, const toml::node& node) {
      if (node.is_string()) {
        engines_[name] = *node.value<std::string>();
      } else {
        servers_[name] = read_server(node);
      }
    });
    const std::vector<const toml::node*> blocks = root_.items("cases");
    root_.require_no_other_keys();
    for (const toml::node* block : blocks) read_block(*block);
    if (cases_.empty()) throw Error("it has no [[cases]]");
    return std::move(cases_);
  }

 private:
  template <typename Take>
  void for_each_named(const std::string& section, const Take& take) {
    const toml::node* node = root_.node(section);
    if (node == nullptr) return;
    const Table table(*node);
    for (const auto& [name, value] : *table) take(std::string(name.str()), value);
  }

  ModelSource read_model_with_spec(const std::string& name, const toml::node& node) const {
    Table table(node);
    ModelSource model{name,
                      table.get<std::string>("path").value_or(""),
                      {},
                      read_options(table, "models").model_options};
    table.require_no_other_keys();
    if (model.location.empty())
      throw Error("line {}: the model's path is empty", Table::line_of(node));
    for (std::optional<fs::path>* path : {&model.spec.graph, &model.spec.adapter}) {
      if (*path) *path = folder_ / **path;
    }
    return model;
  }

  ModelSource read_model(const std::string& name, const toml::node& node) const {
    if (node.at_path("path")) return read_model_with_spec(name, node);
    if (node.value<std::string>() == "")
      throw Error("line {}: the model's path is empty", Table::line_of(node));
    if (const auto location = node.value<std::string>()) return {name, *location, {}};
    ModelSource model{name, {}, {}};
    const Table options(node);
    for (const auto& [key, value] : *options) {
      if (value.is_boolean() && !*value.value<bool>()) continue;
      std::ostringstream text;
      text << "--" << replace_all(key.str(), "_", "-");
      if (!value.is_boolean()) text << '=';
      if (value.is_integer()) text << *value.value<int64_t>();
      if (value.is_floating_point()) text << fmt::format("{}", *value.value<double>());
      if (value.is_string()) text << *value.value<std::string>();
      model.recipe.push_back(text.str());
    }
    return model;
  }

  Input read_input(const std::string& name, const toml::node& node) const {
    Table table(node);
    const Arguments given = read_options(table, "inputs");
    Input input{name,
                given.prompt,
                {},
                given.generated.value_or(0),
                given.steps,
                table.get<bool>("sweep").value_or(false),
                given.max_tokens};
    for (const std::string& file : given.images) input.files.images.push_back(folder_ / file);
    for (const std::string& file : given.audio) input.files.audio.push_back(folder_ / file);
    const std::string tokens = given.tokens.value_or("");
    const auto& prompt_file = given.prompt_file;
    const auto& tokens_file = given.tokens_file;
    table.require_no_other_keys();
    at_line_of(node, [&] {
      const auto texts = std::ranges::count(
          std::array{input.prompt.has_value(), !tokens.empty(), prompt_file.has_value(),
                     tokens_file.has_value(), input.is_sweep},
          true);
      if (texts > 1 || (texts == 0 && input.files.empty()))
        throw Error("an input needs one of prompt, prompt_file, tokens, tokens_file and sweep");
      if (input.is_sweep && (input.generated > 0 || !input.steps.empty()))
        throw Error("a sweep chooses its own tokens and steps");
      if (input.max_tokens && !input.is_sweep) throw Error("max_tokens is for a sweep");
      const std::string file = prompt_file.value_or(tokens_file.value_or(""));
      if (prompt_file)
        input.prompt = concerning(file, [&] { return read_text_file(folder_ / file); });
      input.tokens = tokens_file
                         ? concerning(file, [&] { return read_tokens_file(folder_ / file); })
                         : parse_tokens(tokens);
    });
    return input;
  }

  servers::Target read_server(const toml::node& node) const {
    Arguments given;
    if (node.is_table()) {
      Table table(node);
      given = read_options(table, "engines");
      table.require_no_other_keys();
    }
    servers::Target server{given.url.value_or(""), given.server_command.value_or(""),
                           given.served_name};
    if (server.url.empty() == server.command.empty())
      throw Error("line {}: an engine is a command in quotes, or a table with either url or serve",
                  Table::line_of(node));
    server.folder = folder_;
    return server;
  }

  static SiteFilter read_filter(Table& table) {
    const std::string layers = table.joined("layers");
    const std::string sites = table.joined("sites");
    return at_line_of(*table, [&] { return SiteFilter(layers, sites); });
  }

  // Its file is still a pattern.
  static std::optional<Golden> read_golden(const toml::node* node) {
    if (node == nullptr) return {};
    if (const auto pattern = node->value<std::string>())
      return Golden{*pattern, {.compressed = true}};
    Table table(*node);
    const Golden golden{table.get<std::string>("file").value_or("{model}-{input}.h5"),
                        {read_filter(table), table.get<bool>("last_logits").value_or(false), true}};
    table.require_no_other_keys();
    return golden;
  }

  // What all the cases of a block share.
  static Case read_settings(Table& table) {
    Arguments given;
    if (const toml::node* numerics = table.node("numerics"))
      given.judge.numerics = as_json(*Table(*numerics));
    given = read_options(table, "cases", given);
    Case shared;
    shared.name = table.get<std::string>("name").value_or("");
    shared.timeout = given.timeout;
    shared.map = given.pairing.map;
    shared.takes_batches = given.takes_batches;
    shared.judging = given.judge;
    shared.judging.filter = read_filter(table);
    shared.golden = read_golden(table.node("golden"));
    shared.replays = table.get<bool>("replay").value_or(true);
    shared.max_kl = table.get<double>("max_kl");
    shared.max_mean_kl = table.get<double>("max_mean_kl");
    shared.min_top1 = table.get<double>("min_top1");
    const std::vector<std::string> allowed = table.words("allow");
    at_line_of(*table, [&] {
      for (const std::string& name : allowed)
        shared.allows.*require_named(allowances, name, "allowance").value = true;
      shared.judging.allow_partial = shared.allows.partial;
      shared.judging.allows_missing_sites = shared.allows.missing_sites |= shared.allows.partial;
      shared.judging.excuse_for_gaps = R"(allowing "partial" excuses that)";
      shared.judging.numerics = numerics_from_words({}, shared.judging.numerics);
      if (!shared.replays && !shared.golden) throw Error("without replay, a case needs a golden");
      if (!(shared.max_kl.value_or(0) >= 0 && shared.max_mean_kl.value_or(0) >= 0))
        throw Error("a limit on KL cannot be negative");
      if (const double share = shared.min_top1.value_or(0); !(share >= 0 && share <= 1))
        throw Error("min_top1 is a share, from 0 to 1");
    });
    return shared;
  }

  static std::vector<Choices> read_matrix(Table& table) {
    std::vector<Choices> matrix(1);
    for (size_t axis = 0; axis < axes.size(); ++axis) {
      const std::string key = fmt::format("{}s", axes[axis]);
      const std::vector<std::string> values = table.words(key);
      // An engine must not pass by declaring itself coarser, so not even the numerics have
      // defaults.
      if (values.empty())
        throw Error("line {}: these cases must state their {}", Table::line_of(*table), key);
      if (matrix.size() * values.size() > most_cases)
        throw Error("a gate is limited to {} cases", most_cases);
      for (Choices choices : std::exchange(matrix, {})) {
        for (const std::string& value : values) {
          choices[axis] = value;
          matrix.push_back(choices);
        }
      }
    }
    for (const toml::node* node : table.items("exclude")) {
      Table rule(*node);
      std::array<std::optional<std::string>, axes.size()> wanted;
      for (size_t axis = 0; axis < axes.size(); ++axis)
        wanted[axis] = rule.get<std::string>(axes[axis]);
      rule.require_no_other_keys();
      const auto matches = [&](const Choices& choices) {
        return std::ranges::equal(choices, wanted, [](const std::string& own, const auto& other) {
          return other.value_or(own) == own;
        });
      };
      if (std::erase_if(matrix, matches) == 0 || matrix.empty())
        throw Error("line {}: this excludes {} case", Table::line_of(*node),
                    matrix.empty() ? "every" : "no");
    }
    return matrix;
  }

  template <typename Entry>
  static Entry defined(const std::vector<Entry>& entries, const std::string& name,
                       const char* table) {
    if (const Entry* entry = find_named(entries, name)) return *entry;
    throw Error("'{}' is not in [{}], which has {}", name, table,
                entries.empty() ? "nothing" : list_names(entries));
  }

  Case make_case(Case one, const Choices& choices) const {
    const auto& [model, input, backend, precision, cache] = choices;
    one.name += fmt::format("{}{}", one.name.empty() ? "" : "/", fmt::join(choices, "/"));
    one.model = defined(models_, model, "models");
    // Only a folder may have sites that are not built in, and those show when it is opened.
    if (one.model.location.empty() || fs::is_regular_file(folder_ / one.model.location)) {
      one.judging.filter.require_names_among({});
      if (one.golden) one.golden->recipe.filter.require_names_among({});
    }
    one.input = defined(inputs_, input, "inputs");
    one.backend = backend;
    if (engines_.contains(backend)) one.command = engines_.at(backend);
    if (servers_.contains(backend)) one.server = servers_.at(backend);
    if (one.server &&
        (one.golden || !one.input.steps.empty() || one.judging.filter != SiteFilter()))
      throw Error("a server is judged by its replies, with no golden, steps, layers or sites");
    if (!one.command && !one.server && parse_backend(backend) == BackendKind::Reference)
      throw Error("a gate holds other backends to the reference");
    if (one.input.is_sweep && !one.server &&
        (one.golden || one.max_kl || one.max_mean_kl || one.min_top1))
      throw Error("a sweep is judged by replay alone, with no golden or limit on the logits");
    if (!one.command) one.judging.qk_order.reset();  // it describes the user's engines
    one.judging.leaves_gpu_alone = one.command || one.server;
    one.judging.precision = parse_precision(precision);
    one.judging.cache = parse_cache(cache).name();
    if (one.map) one.map = folder_ / replace_all(one.map->string(), "{model}", model);
    if (one.golden)
      one.golden->file =
          (folder_ /
           replace_all(replace_all(one.golden->file.string(), "{model}", model), "{input}", input))
              .lexically_normal();
    return one;
  }

  void read_block(const toml::node& node) {
    Table table(node);
    const Case shared = read_settings(table);
    // A misspelt key is better news than the one that it leaves missing.
    for (const char* axis : axes) table.node(fmt::format("{}s", axis));
    table.node("exclude");
    table.require_no_other_keys();
    for (const Choices& choices : read_matrix(table))
      at_line_of(node, [&] { add(make_case(shared, choices)); });
  }

  void add(Case one) {
    if (!names_.insert(one.name).second)
      throw Error("the case {} comes twice; give its block a name", one.name);
    cases_.push_back(std::move(one));
    const Case& added = cases_.back();
    if (!added.golden) return;
    const Case& owner =
        cases_[owners_.try_emplace(added.golden->file, cases_.size() - 1).first->second];
    if (owner.model.name != added.model.name || owner.input.name != added.input.name ||
        owner.golden->recipe != added.golden->recipe)
      throw Error("{} and {} need different goldens, but name one file", owner.name, added.name);
  }

  fs::path folder_;
  Table root_;
  std::vector<ModelSource> models_;
  std::vector<Input> inputs_;
  std::map<std::string, std::string> engines_;
  std::map<std::string, servers::Target> servers_;
  std::vector<Case> cases_;
  std::set<std::string> names_;
  std::map<fs::path, size_t> owners_;  // the first case of each golden
};

}  // namespace

Manifest read_manifest(const fs::path& file) {
  return concerning(fmt::format("manifest '{}'", file.string()), [&] {
    const std::string text = read_text_file(file);
    Checksum id;
    id.add(std::as_bytes(std::span(text)));
    return Manifest{file, id.hex(), Reader(file, parse_toml(text)).read()};
  });
}

std::vector<fs::path> input_files(const fs::path& manifest) {
  toml::table root;
  try {
    root = parse_toml(read_text_file(manifest));
  } catch (const std::runtime_error&) {
    return {};  // read_manifest() says why
  }
  std::vector<fs::path> files;
  if (const toml::table* inputs = root["inputs"].as_table()) {
    for (const auto& [name, input] : *inputs) {
      for (const char* key : {"prompt_file", "tokens_file"}) {
        if (const auto file = input.at_path(key).value<std::string>())
          files.push_back(manifest.parent_path() / *file);
      }
    }
  }
  return files;
}

}  // namespace lockstep::gate
