#include <numeric>

#include "engine/model/named.hpp"
#include "harness/cli/commands.hpp"
#include "harness/cli/resolve.hpp"
#include "harness/synth/random_model.hpp"
#include "reports/wording.hpp"

namespace lockstep::cli {
namespace {

constexpr auto formats = std::to_array<Choice<ModelFormat>>(
    {{"gguf", ModelFormat::Gguf}, {"hf", ModelFormat::HuggingFace}});

ModelConfig config_of(const ModelArguments& make) {
  ModelConfig config = require_named(model_shapes(), make.shape, "shape").config;
  config.layers = make.layers.value_or(config.layers);
  config.hidden = make.hidden.value_or(config.hidden);
  config.ffn = make.ffn.value_or(config.ffn);
  config.heads = make.heads.value_or(config.heads);
  config.kv_heads = make.kv_heads.value_or(std::gcd(config.kv_heads, config.heads));
  config.head_dim = make.head_dim.value_or(config.hidden / std::max<size_t>(config.heads, 1));
  config.vocab = make.vocab.value_or(config.vocab);
  config.context = make.context.value_or(config.context);
  config.rope_theta = make.rope_theta.value_or(config.rope_theta);
  config.norm_eps = make.norm_eps.value_or(config.norm_eps);
  config.tied_output = make.tied.value_or(config.tied_output);
  return config;
}

}  // namespace

int make_model_command(const Arguments& arguments) {
  const ModelArguments& make = arguments.make;
  const std::filesystem::path output = arguments.output.value();
  std::string type = make.type;
  std::ranges::transform(type, type.begin(),
                         [](unsigned char letter) { return std::tolower(letter); });
  const ModelRecipe recipe{config_of(make), require_named(weight_types, type, "weight type").type,
                           make.seed, threads_of(arguments)};
  const ModelFormat format =
      require_named(formats, make.format.value_or(output.extension() == ".gguf" ? "gguf" : "hf"),
                    "format")
          .value;

  if (format == ModelFormat::Gguf) {
    if (make.shards != 1) throw Error("--shards applies only to a folder");
    write_gguf(recipe, output);
  } else {
    write_hf_folder(recipe, output, make.shards);
  }

  size_t values = 0;
  size_t unblocked = 0;
  for (const TensorSpec& spec : recipe.stored_tensors()) {
    values += spec.rows() * spec.cols();
    unblocked += spec.shape.size() == 2 && recipe.type_of(spec, format) != recipe.type ? 1 : 0;
  }
  fmt::print("Wrote {}: {}, {} {} weights\n", reports::printable(output.string()),
             reports::counted(recipe.config.layers, "layer"), values, type);
  if (unblocked > 0)
    fmt::print("Matrices kept in f16 because their rows do not fill {} blocks: {}\n", type,
               unblocked);
  return 0;
}

}  // namespace lockstep::cli
