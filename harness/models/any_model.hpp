#pragma once

#include "harness/models/graph_source.hpp"
#include "harness/trace/filter.hpp"
#include "harness/trace/trace.hpp"
#include "model/model.hpp"
#include "reference/families/weights.hpp"

namespace lockstep {

// Where a model's graph comes from.
enum class Spec { Auto, BuiltIn, Transformers, Engine };

Spec parse_spec(std::string_view name);

struct SpecOptions {
  ModelOptions files = {};
  Spec spec = Spec::Auto;  // which takes a built-in family if the model is of one
  std::optional<std::filesystem::path> graph = {};
  bool trusts_remote_code = false;
  std::optional<std::filesystem::path> adapter = {};
  std::string overrides = {};  // JSON: settings in place of those of config.json
  bool is_of_calls = false;    // that graph is of one dump's calls, and takes whole tensors
  // From a dump of llama.cpp: its graph, and the GGUF file that it ran.
  std::optional<std::filesystem::path> engines_graph = {};
  std::optional<std::filesystem::path> conversion = {};
};

// A folder, or the id of one in the Hugging Face cache. Throws on anything else.
std::filesystem::path find_model_folder(const std::filesystem::path& path);

// Whether lockstep.describe wrote it.
bool is_a_described_module(const std::filesystem::path& path);

// What is judged: a model of a built-in family, or one with a graph from elsewhere.
class AnyModel {
 public:
  // NOLINTNEXTLINE(google-explicit-constructor): it refers to `model`, which must outlive it
  AnyModel(const Model& model)
      : path_(model.path()), built_in_(&model), weights_(std::in_place, model.files()) {}
  explicit AnyModel(const std::filesystem::path& path, const SpecOptions& options = {});
  // For judging by a golden's limits alone, which needs no graph. The golden says what it can of
  // the model, and for the model if `path` holds none.
  AnyModel(const std::filesystem::path& path, const SpecOptions& options, const Trace& golden);

  const std::filesystem::path& path() const { return path_; }
  // Absolute, or empty.
  const std::filesystem::path& adapter_path() const { return adapter_path_; }
  bool is_described() const { return described_ != nullptr; }
  // Such a graph shows that the kernels are right, and nothing of the wiring.
  bool has_engines_graph() const { return has_engines_graph_; }
  GraphOrigin origin() const;
  // Null unless it is of a built-in family.
  const Model* built_in() const { return built_in_; }
  bool runs_on_backends() const { return why_not_on_backends().empty(); }
  // Throws, saying what to do instead, unless the optimised backends can run it.
  const Model& for_backends() const;

  bool has_graph() const { return !golden_; }
  // For sequences of up to `tokens`.
  reference::Graph graph(size_t tokens) const;
  KnownSites sites(size_t tokens) const;

  size_t layers() const;
  size_t vocab() const;
  // If not, it is a described module, whose rows all have the id 0.
  bool takes_tokens() const { return vocab() != 1; }
  // Whether it is an encoder or the like, whose graph is made from a dump of its calls.
  bool needs_calls() const;
  size_t context() const;  // 0 when the model declares none
  size_t weight_count() const;
  QkOrder qk_order() const { return built_in_ ? built_in_->qk_order() : QkOrder::Halves; }

  // A model of a built-in family has the same ids whichever graph it is given.
  std::string architecture() const;  // JSON
  std::string architecture_id() const;
  std::string weights_id() const;

  const Tokenizer& tokenizer() const { return lazy_tokenizer().get(); }
  std::optional<Token> bos() const { return lazy_tokenizer().bos(); }
  void require_known(std::span<const Token> tokens) const {
    require_in_vocabulary(tokens, vocab());
  }

 private:
  void open(const SpecOptions& options);
  void open_built_in(const SpecOptions& options);
  std::string why_not_on_backends() const;
  void open_gguf(const SpecOptions& options);
  void open_folder(const SpecOptions& options);
  reference::Graph source_graph(size_t tokens) const;
  const LazyTokenizer& lazy_tokenizer() const;
  size_t size_named(const char* name, size_t ModelConfig::*of_family,
                    size_t GraphSource::Sizes::*of_description) const;

  std::filesystem::path path_;
  std::unique_ptr<ScratchFolder> overridden_;  // what is read in place of `path_`
  std::filesystem::path adapter_path_;
  std::unique_ptr<reference::Adapter> adapter_;
  std::unique_ptr<Model> owned_;
  const Model* built_in_ = nullptr;
  std::optional<reference::FamilyWeights> weights_;  // of that model
  std::string why_not_built_in_;
  std::unique_ptr<GraphSource> described_;
  bool has_engines_graph_ = false;
  std::optional<TensorStore> conversion_;
  // For as many tokens.
  mutable std::pair<size_t, reference::Graph> converted_;
  std::optional<std::pair<TraceInfo, KnownSites>> golden_;
  mutable std::optional<LazyTokenizer> tokenizer_;
};

// Throws if the filter names a layer or a site that the model lacks.
void require_within(const SiteFilter& filter, const AnyModel& model);

}  // namespace lockstep
