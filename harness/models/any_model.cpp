#include "harness/models/any_model.hpp"

#include "base/checksum.hpp"
#include "base/json_file.hpp"
#include "base/named.hpp"
#include "base/progress.hpp"
#include "harness/models/converted_weights.hpp"
#include "harness/models/described_folder.hpp"
#include "harness/models/listed_gguf.hpp"
#include "harness/models/overrides.hpp"
#include "harness/models/own_code.hpp"
#include "harness/trace/identity.hpp"
#include "model/hub_cache.hpp"
#include "reference/families/decoder.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// lockstep.describe writes it beside the weights.
constexpr const char* graph_of_a_module = "lockstep-graph.json";

std::optional<fs::path> folder_if_any(const fs::path& path) {
  try {
    return find_model_folder(path);
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

Spec parse_spec(std::string_view name) {
  constexpr auto specs = std::to_array<Choice<Spec>>({{"auto", Spec::Auto},
                                                      {"builtin", Spec::BuiltIn},
                                                      {"transformers", Spec::Transformers},
                                                      {"engine", Spec::Engine}});
  return require_named(specs, name, "spec").value;
}

fs::path find_model_folder(const fs::path& path) {
  fs::path found = fs::exists(path) ? path : find_in_hub_cache(path.string());
  if (!fs::exists(found / "config.json"))
    throw Error("a graph from transformers needs a Hugging Face folder, with its config.json");
  return found;
}

bool is_a_described_module(const fs::path& path) { return fs::exists(path / graph_of_a_module); }

AnyModel::AnyModel(const fs::path& path, const SpecOptions& options) : path_(path) {
  open(options);
}

AnyModel::AnyModel(const fs::path& path, const SpecOptions& options, const Trace& golden)
    : path_(path) {
  if (fs::exists(path)) open(options);
  if (built_in_ != nullptr && !is_described()) return;
  golden_ = {golden.info, sites_of(golden)};
  golden_->second.ignores_others = true;
}

void AnyModel::open(const SpecOptions& options) {
  if (options.graph && options.spec == Spec::BuiltIn)
    throw Error("a stored graph cannot go with the spec 'builtin'");
  if (options.adapter) {
    adapter_ = std::make_unique<reference::Adapter>(*options.adapter);
    adapter_path_ = fs::absolute(*options.adapter);
  }
  const bool is_listed = options.graph || options.engines_graph;
  if (options.spec == Spec::Engine && !(is_listed && fs::is_regular_file(path_)))
    throw Error(
        "the spec 'engine' needs a GGUF file, and the graph that lockstep-llama records with "
        "--observe auto");
  if (fs::is_regular_file(path_) && options.spec != Spec::Transformers) return open_gguf(options);
  if (options.overrides.empty()) {
    open_folder(options);
  } else {
    const fs::path given = find_model_folder(path_);
    overridden_ = with_overrides(given, options.overrides);
    path_ = overridden_->path();
    open_folder(options);
    path_ = given;
  }
  if (!options.conversion) return;
  concerning(fmt::format("model '{}'", options.conversion->string()),
             [&] { read_gguf_parts(*options.conversion, conversion_.emplace()); });
}

void AnyModel::open_built_in(const SpecOptions& options) {
  owned_ = std::make_unique<Model>(path_, options.files);
  concerning(fmt::format("model '{}'", path_.string()), [&] {
    const reference::FamilyWeights weights(owned_->files(), adapter_.get());
    weights.require_complete();
    weights_.emplace(weights);
  });
  built_in_ = owned_.get();
}

void AnyModel::open_gguf(const SpecOptions& options) {
  why_not_built_in_ = "its graph is llama.cpp's";
  try {
    if (!options.graph && options.spec != Spec::Engine) {
      return open_built_in(options);
    }
  } catch (const Error& error) {
    const bool may_be_listed = options.spec == Spec::Auto;
    if (may_be_listed && !options.engines_graph &&
        dynamic_cast<const Unsupported*>(&error) != nullptr)
      throw Error(
          "{}; `lockstep check` takes any GGUF file with a dump from `lockstep-llama --observe "
          "auto`",
          error.what());
    if (!may_be_listed || !options.engines_graph) throw;
    why_not_built_in_ = error.what();
  }
  if (adapter_)
    throw Error("an adapter cannot go on llama.cpp's graph; give the source folder as --model");
  described_ = concerning(fmt::format("model '{}'", path_.string()), [&] {
    return std::make_unique<ListedGguf>(path_,
                                        options.graph ? *options.graph : *options.engines_graph);
  });
  has_engines_graph_ = true;
}

void AnyModel::open_folder(const SpecOptions& options) {
  if (options.is_of_calls || is_a_described_module(path_)) {
    why_not_built_in_ = "it is described by its modules";
    described_ = concerning(fmt::format("model '{}'", path_.string()), [&] {
      return std::make_unique<DescribedFolder>(
          path_, options.graph.value_or(path_ / graph_of_a_module), false, adapter_.get());
    });
    return;
  }
  const bool wants_description = options.graph || options.spec == Spec::Transformers;
  try {
    open_built_in(options);
    path_ = owned_->path();
    const bool runs_own_code =
        options.trusts_remote_code && options.spec == Spec::Auto && has_own_code(path_);
    if (!wants_description && !runs_own_code) return;
  } catch (const Error& error) {
    const bool is_of_another_kind =
        dynamic_cast<const Unsupported*>(&error) != nullptr && folder_if_any(path_);
    if (!wants_description && (options.spec == Spec::BuiltIn || !is_of_another_kind)) throw;
    why_not_built_in_ = error.what();
  }
  concerning(fmt::format("model '{}'", path_.string()), [&] {
    path_ = find_model_folder(path_);
    described_ = std::make_unique<DescribedFolder>(path_, options.graph, options.trusts_remote_code,
                                                   adapter_.get());
  });
}

std::string AnyModel::why_not_on_backends() const {
  if (built_in_ == nullptr)
    return why_not_built_in_ + "; the avx and cuda backends run only the built-in families";
  const std::string lacking = adapter_ ? "an adapter" : built_in_->what_lacks_kernels();
  return lacking.empty() ? "" : "the avx and cuda backends do not run a model with " + lacking;
}

const Model& AnyModel::for_backends() const {
  if (runs_on_backends()) return *built_in_;
  throw Error("{}, so give your own engine with --run", why_not_on_backends());
}

reference::Graph AnyModel::graph(size_t tokens) const {
  if (conversion_ && converted_.first < tokens) {
    converted_ = {tokens, source_graph(tokens)};
    reference::Graph& own = converted_.second;
    for (size_t node : take_converted_weights(own, *conversion_)) {
      while (!own[node].is_site) ++node;
      own.origin.unconverted.push_back(own[node].site);
    }
  }
  reference::Graph graph = conversion_ ? converted_.second : source_graph(tokens);
  GraphOrigin whence = origin();
  whence.unconverted = graph.origin.unconverted;
  whence.is_the_engines = has_engines_graph_;
  if (built_in_ != nullptr) whence.ignored_settings = built_in_->files().ignored_settings;
  graph.origin = std::move(whence);
  graph.qk_order = qk_order();
  return graph;
}

reference::Graph AnyModel::source_graph(size_t tokens) const {
  if (is_described()) return described_->graph(tokens);
  return weights_ ? reference::build_graph(*weights_) : reference::build_graph(for_backends());
}

KnownSites AnyModel::sites(size_t tokens) const {
  if (golden_) return golden_->second;
  const reference::Graph graph = source_graph(tokens);
  KnownSites known;
  known.needs_tokens = reference::reads_tokens(graph);
  for (const reference::Node& node : graph) {
    if (!node.is_site) continue;
    known.shapes[node.site] = node.type.row();
    known.order.push_back(node.site);
    if (!node.module.empty()) known.aliases.try_emplace(node.module, node.site);
    // The names that the built-in families have for these serve here too.
    const auto usual = reference::is_attention(node.op) ? SiteKind::AttnContext : node.role;
    if (is_described() && (usual == SiteKind::AttnContext || usual == SiteKind::ExpertChoice) &&
        node.site.layer != no_layer)
      known.aliases.try_emplace(fmt::format("layers.{}.{}", node.site.layer, info(*usual).name),
                                node.site);
  }
  // A module may be called as a site is, such as `embed`, and then gives `embed.out`.
  for (const Site site : known.order) known.aliases.erase(replace_all(site.path(), "/", "."));
  return known;
}

size_t AnyModel::size_named(const char* name, size_t ModelConfig::*of_family,
                            size_t GraphSource::Sizes::*of_description) const {
  if (built_in_ != nullptr) return built_in_->config().*of_family;
  if (golden_) return setting_of(golden_->first.config, name).value_or(0);
  return described_->sizes().*of_description;
}

size_t AnyModel::layers() const {
  return size_named("layers", &ModelConfig::layers, &GraphSource::Sizes::layers);
}

size_t AnyModel::vocab() const {
  return size_named("vocab", &ModelConfig::vocab, &GraphSource::Sizes::vocab);
}

bool AnyModel::needs_calls() const {
  try {
    vocab();
    return false;
  } catch (const Error& error) {
    if (std::string_view(error.what()).ends_with("only by a dump of its calls")) return true;
    throw;
  }
}

size_t AnyModel::context() const {
  return size_named("context", &ModelConfig::context, &GraphSource::Sizes::context);
}

size_t AnyModel::weight_count() const {
  size_t count = 0;
  if (built_in_ != nullptr) {
    for (const TensorSpec& spec : tensor_specs(built_in_->config()))
      count += spec.rows() * spec.cols();
  } else if (is_described()) {
    for (const auto& [name, tensor] : described_->store().tensors)
      count += std::reduce(tensor.shape.begin(), tensor.shape.end(), size_t{1}, std::multiplies());
  }
  return count;
}

GraphOrigin AnyModel::origin() const {
  if (is_described()) return described_->origin();
  return {.doubt = has_own_code(path_) ? own_code_left_aside : ""};
}

std::string AnyModel::architecture() const {
  if (built_in_ != nullptr) return describe_architecture(built_in_->config());
  if (!is_described()) return golden_->first.config;
  Json json = Json::parse(described_->settings());
  json.update({{"layers", layers()}, {"vocab", vocab()}});
  return json.dump();
}

std::string AnyModel::architecture_id() const {
  if (built_in_ != nullptr) return lockstep::architecture_id(built_in_->config());
  if (!is_described()) return golden_->first.architecture_id;
  Checksum checksum;
  checksum.add(std::as_bytes(std::span(described_->settings())));
  return checksum.hex();
}

std::string AnyModel::weights_id() const {
  if (built_in_ != nullptr)
    return lockstep::weights_id(built_in_->files(),
                                [&](const TensorSpec& spec) { return weights_->bind(spec); });
  return is_described() ? described_->weights_id() : golden_->first.weights_id;
}

const LazyTokenizer& AnyModel::lazy_tokenizer() const {
  if (built_in_ != nullptr) return built_in_->lazy_tokenizer();
  if (!tokenizer_) {
    tokenizer_.emplace(path_, [source = described_.get()] {
      if (source == nullptr) throw Error("it is not there");
      return source->read_tokenizer();
    });
  }
  return *tokenizer_;
}

void require_within(const SiteFilter& filter, const AnyModel& model) {
  filter.require_layers_within(model.layers());
  if (!filter.named_sites().empty()) filter.require_names_among(model.sites(1).order);
}

}  // namespace lockstep
