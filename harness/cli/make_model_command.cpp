#include <numeric>

#include "base/named.hpp"
#include "harness/cli/commands.hpp"
#include "harness/cli/resolve.hpp"
#include "harness/synth/random_model.hpp"
#include "model/family.hpp"
#include "reports/wording.hpp"

namespace lockstep::cli {
namespace {

constexpr auto model_formats = std::to_array<Choice<ModelFormat>>(
    {{"gguf", ModelFormat::Gguf}, {"hf", ModelFormat::HuggingFace}});

void set_sizes(const ModelArguments& make, const ModelConfig& shape, ModelConfig& config) {
  config.layers = make.layers.value_or(shape.layers);
  config.hidden = make.hidden.value_or(shape.hidden);
  config.ffn = make.ffn.value_or(shape.ffn);
  config.heads = make.heads.value_or(shape.heads);
  config.kv_heads = make.kv_heads.value_or(std::gcd(shape.kv_heads, config.heads));
  config.head_dim = make.head_dim.value_or(config.hidden / std::max<size_t>(config.heads, 1));
  config.vocab = make.vocab.value_or(shape.vocab);
  config.context = make.context.value_or(shape.context);
}

RopeConfig rope_of(const ModelArguments& make, float theta, size_t context) {
  RopeConfig rope{make.rope_theta.value_or(theta), parse_rope_scaling(make.rope_scaling)};
  if (rope.scaling == RopeScaling::None) {
    if (make.rope_factor || make.original_context) throw Error("name a --rope-scaling too");
    return rope;
  }
  rope.factor = make.rope_factor.value_or(8);
  rope.original_context =
      make.original_context.value_or(static_cast<double>(context) / std::max(rope.factor, 1.0F));
  if (rope.scaling == RopeScaling::Llama3) rope.fast_turns = 4;
  return rope;
}

void set_features(const ModelArguments& make, const Family& family, ModelConfig& config) {
  const auto require = [&](bool asked, bool has, std::string_view option) {
    if (asked && !has) throw Error("{} does not apply to the {} family", option, family.name);
  };
  require(make.window.has_value(), family.has_window, "--window");
  require(make.rotated.has_value(), family.has_partial_rotation, "--rotated");
  require(make.score_cap.has_value(), family.has_score_cap, "--score-cap");
  require(make.logit_cap.has_value(), family.has_logit_cap, "--logit-cap");
  require(make.biases, family.name == "llama", "--biases");
  config.set_window(make.window.value_or(family.window_period > 0 ? 16 : 0), family.window_period);
  config.set_rotated(make.rotated.value_or(config.head_dim));
  config.score_cap = make.score_cap.value_or(family.has_score_cap ? 50 : 0);
  config.logit_cap = make.logit_cap.value_or(family.has_score_cap ? 30 : 0);
  if (make.biases) config.qkv_bias = config.o_bias = config.ffn_bias = true;
}

ModelConfig config_of(const ModelArguments& make) {
  const ModelConfig& shape = require_named(model_shapes(), make.shape, "shape").config;
  const Family& family = require_named(families(), make.family, "family");
  ModelConfig config = family.base_config();
  config.storage = family.hf_storage;
  set_sizes(make, shape, config);
  set_features(make, family, config);
  config.rope = rope_of(make, shape.rope.theta, config.context);
  config.norm_eps = make.norm_eps.value_or(shape.norm_eps);
  config.tied_output = make.tied.value_or(shape.tied_output || family.scales_embedding);
  return config;
}

}  // namespace

std::pair<ModelRecipe, ModelFormat> make_model(const Arguments& arguments) {
  const ModelArguments& make = arguments.make;
  const std::filesystem::path output = arguments.output.value();
  std::string type = make.type;
  std::ranges::transform(type, type.begin(),
                         [](unsigned char letter) { return std::tolower(letter); });
  ModelRecipe recipe{config_of(make), require_named(backend_types, type, "weight type").type,
                     make.seed, threads_of(arguments)};
  recipe.embed_spread = make.embed_spread.value_or(recipe.embed_spread);
  recipe.qk_spread = make.qk_spread.value_or(recipe.qk_spread);
  const ModelFormat format =
      require_named(model_formats,
                    make.format.value_or(output.extension() == ".gguf" ? "gguf" : "hf"), "format")
          .value;

  if (format == ModelFormat::Gguf) {
    if (make.shards != 1) throw Error("--shards applies only to a folder");
    write_gguf(recipe, output);
  } else {
    write_hf_folder(recipe, output, make.shards);
  }
  return {recipe, format};
}

std::filesystem::path make_seeded_model(std::vector<std::string> words,
                                        const std::filesystem::path& folder) {
  const bool is_folder = std::ranges::count(words, "--format=hf") > 0;
  std::filesystem::path path = folder / (is_folder ? "model" : "model.gguf");
  words.insert(words.begin(), {"make-model", fmt::format("--output={}", path.string())});
  Arguments arguments;
  if (std::ranges::count(words, "--help") > 0) throw Error("'help' is no setting of a model");
  parse_command_line(words, arguments);
  make_model(arguments);
  return path;
}

int make_model_command(const Arguments& arguments) {
  const auto [recipe, format] = make_model(arguments);
  const std::string_view type = info(recipe.type).name;
  size_t values = 0;
  size_t unblocked = 0;
  for (const FileTensor& tensor : recipe.file_tensors(format)) {
    values += tensor.values();
    unblocked += tensor.shape.size() == 2 && tensor.type != recipe.type ? 1 : 0;
  }
  fmt::print("Wrote {}: {}, {} {} weights\n", reports::printable(arguments.output.value()),
             reports::counted(recipe.config.layers, "layer"), values, type);
  if (unblocked > 0)
    fmt::print("Matrices kept in f16 because their rows do not fill {} blocks: {}\n", type,
               unblocked);
  return 0;
}

}  // namespace lockstep::cli
