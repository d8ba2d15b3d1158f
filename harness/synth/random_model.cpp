#include "harness/synth/random_model.hpp"

#include <cmath>

#include "harness/support/random.hpp"
#include "harness/synth/quantize.hpp"
#include "harness/trace/row_set.hpp"
#include "reference/products.hpp"

namespace lockstep {
namespace {

// From the name, so that adding a kind of tensor leaves the values of the others alone.
uint64_t seed_of(std::string_view name) {
  uint64_t seed = 0;
  for (const char letter : name) seed = Random({seed, static_cast<uint8_t>(letter)}).bits();
  return seed;
}

// Activations stay near 1 at any width, and attention is neither flat nor one-hot.
std::vector<float> random_row(const TensorSpec& spec, Random random) {
  float mean = 0;
  float spread = (spec.follows_qk_order() ? 1.3F : 1) / std::sqrt(static_cast<float>(spec.cols()));
  if (spec.id.role == Role::Embedding) spread = 0.1F;
  if (spec.shape.size() == 1) std::tie(mean, spread) = std::pair(1.0F, 0.2F);
  std::vector<float> values(spec.cols());
  for (float& value : values) value = mean + spread * random.normal();
  return values;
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
           .rope_theta = rope_theta,
           .tied_output = tied}};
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

std::vector<TensorSpec> ModelRecipe::stored_tensors() const {
  std::vector<TensorSpec> specs = tensor_specs(config);
  std::erase_if(specs, [&](const TensorSpec& spec) {
    return config.tied_output && spec.id.role == Role::Output;
  });
  return specs;
}

WeightType ModelRecipe::type_of(const TensorSpec& spec, ModelFormat format) const {
  if (format == ModelFormat::Gguf && spec.shape.size() == 1) return WeightType::F32;
  return spec.cols() % info(type).block_values == 0 ? type : WeightType::F16;
}

size_t ModelRecipe::bytes_of(const TensorSpec& spec, ModelFormat format) const {
  return spec.rows() * bytes_for(type_of(spec, format), spec.cols());
}

void ModelRecipe::write_values(std::ostream& out, const TensorSpec& spec,
                               ModelFormat format) const {
  const WeightType stored = type_of(spec, format);
  const size_t row_bytes = bytes_for(stored, spec.cols());
  const uint64_t tensor_seed = seed_of(spec.hf_name);
  std::vector<size_t> source_rows(spec.rows());
  for (size_t row = 0; row < spec.rows(); ++row) {
    source_rows[stored_row(spec, config, stored_qk_order(config, format), row)] = row;
  }
  std::vector<std::byte> bytes;
  for (const RowRange part : RowSet({0, spec.rows()}).parts(spec.cols())) {
    bytes.assign(part.size() * row_bytes, {});
    reference::Compute{threads}.for_each(part, [&](size_t row) {
      std::vector<float> values = random_row(spec, Random({seed, tensor_seed, source_rows[row]}));
      // So that a vector kept in f32 equals the one that a folder stores in 16 bits.
      for (float& value : values) value = round_like(type, value);
      quantize(stored, values, std::span(bytes).subspan((row - part.begin) * row_bytes, row_bytes));
    });
    out.write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
  }
}

}  // namespace lockstep
