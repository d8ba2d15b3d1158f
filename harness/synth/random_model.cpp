#include "harness/synth/random_model.hpp"

#include <cmath>

#include "base/random.hpp"
#include "harness/synth/quantize.hpp"
#include "harness/trace/row_set.hpp"
#include "reference/ops/products.hpp"

namespace lockstep {
namespace {

// From the name, so that adding a kind of tensor leaves the values of the others alone.
uint64_t seed_of(const TensorSpec& spec) {
  uint64_t seed = spec.first;
  for (const char letter : spec.hf_name) seed = Random({seed, static_cast<uint8_t>(letter)}).bits();
  return seed;
}

// A row in Hugging Face's layout. Activations stay near 1 at any width, and attention is neither
// flat nor one-hot.
std::vector<float> random_row(const ModelRecipe& recipe, const TensorSpec& spec, Random random) {
  const float mean = spec.is_gain() ? 1 - recipe.config.storage.gain_offset : 0;
  float spread =
      (spec.follows_qk_order() ? recipe.qk_spread : 1) / std::sqrt(static_cast<float>(spec.cols()));
  if (spec.id.role == Role::Embedding) spread = recipe.embed_spread;
  if (spec.shape.size() == 1) spread = 0.2F;
  std::vector<float> values(spec.cols());
  // Rounded now, so that a vector kept in f32 equals the one that a folder stores in 16 bits.
  for (float& value : values) value = round_like(recipe.type, mean + spread * random.normal());
  return values;
}

// What a converter does to a bias or a gain.
std::vector<float> converted_vector(const std::vector<float>& values, const TensorSpec& spec,
                                    const ModelConfig& config) {
  const QkOrder order = stored_qk_order(config, ModelFormat::Gguf);
  std::vector<float> converted(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    converted[stored_index(spec, config, order, i)] =
        values[i] + (spec.is_gain() ? config.storage.gain_offset : 0);
  }
  return converted;
}

void write_part(std::ostream& out, const ModelRecipe& recipe, const TensorSpec& spec,
                WeightType type, ModelFormat format) {
  const size_t row_bytes = bytes_for(type, spec.cols());
  const uint64_t tensor_seed = seed_of(spec);
  const QkOrder order = stored_qk_order(recipe.config, format);
  std::vector<size_t> source_rows(spec.rows());
  for (size_t row = 0; row < spec.rows(); ++row)
    source_rows[stored_index(spec, recipe.config, order, row)] = row;
  std::vector<std::byte> bytes;
  for (const RowRange rows : RowSet({0, spec.rows()}).parts(spec.cols())) {
    bytes.assign(rows.size() * row_bytes, {});
    reference::Compute{recipe.threads}.for_each(rows, [&](size_t row) {
      std::vector<float> values =
          random_row(recipe, spec, Random({recipe.seed, tensor_seed, source_rows[row]}));
      if (format == ModelFormat::Gguf && spec.shape.size() == 1)
        values = converted_vector(values, spec, recipe.config);
      quantize(type, values, std::span(bytes).subspan((row - rows.begin) * row_bytes, row_bytes));
    });
    out.write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
  }
}

ModelShape shape(std::string_view name, size_t layers, size_t hidden, size_t ffn, size_t heads,
                 size_t kv_heads, size_t vocab, float rope_theta, bool tied) {
  return {name,
          {.layers = layers,
           .hidden = hidden,
           .ffn = ffn,
           .heads = heads,
           .kv_heads = kv_heads,
           .head_dim = hidden / heads,
           .vocab = vocab,
           .context = 8192,
           .tied_output = tied,
           .rope = {rope_theta}}};
}

}  // namespace

const std::vector<ModelShape>& model_shapes() {
  static const std::vector<ModelShape> shapes = {
      shape("tiny", 4, 128, 352, 8, 4, 512, 10000, false),
      shape("135m", 30, 576, 1536, 9, 3, 49152, 100000, true),     // SmolLM2
      shape("1b", 22, 2048, 5632, 32, 4, 32000, 10000, false),     // TinyLlama
      shape("8b", 32, 4096, 14336, 32, 8, 128256, 500000, false),  // Llama 3
  };
  return shapes;
}

std::vector<FileTensor> ModelRecipe::file_tensors(ModelFormat format) const {
  std::vector<FileTensor> tensors;
  for (const TensorSpec& spec : tensor_specs(config)) {
    if (config.tied_output && spec.id.role == Role::Output) continue;
    WeightType stored = spec.cols() % info(type).block_values == 0 ? type : WeightType::F16;
    if (format == ModelFormat::Gguf && spec.shape.size() == 1) stored = WeightType::F32;
    if (spec.first == 0) tensors.push_back({spec.name(format), spec.stored_shape(), stored, {}});
    tensors.back().parts.push_back(spec);
  }
  return tensors;
}

void ModelRecipe::write_values(std::ostream& out, const FileTensor& tensor,
                               ModelFormat format) const {
  for (const TensorSpec& part : tensor.parts) write_part(out, *this, part, tensor.type, format);
}

}  // namespace lockstep
