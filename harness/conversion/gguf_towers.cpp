#include "harness/conversion/gguf_towers.hpp"

#include "base/text.hpp"
#include "harness/conversion/folders.hpp"
#include "harness/conversion/gguf_tensors.hpp"

namespace lockstep {
namespace {

// By its name in the file, after the prefix: its names in config.json.
constexpr auto tower_settings = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"block_count", "num_hidden_layers depth"},
    {"attention.head_count", "num_attention_heads num_heads"},
    {"attention.layer_norm_epsilon", "layer_norm_eps"},
    {"image_size", "image_size"},
    {"patch_size", "patch_size"},
    {"projector.scale_factor", "scale_factor"},
});

// The converter only renames their tensors. Those of any other may be changed in any way.
constexpr std::string_view plain_towers = "bert idefics3";

bool has_any(std::string_view name, std::string_view words) {
  return std::ranges::any_of(split(words, " "), [&](std::string_view word) {
    return name.find(word) != std::string_view::npos;
  });
}

void compare_tower_settings(const Json& config, const GgufMetadata& metadata,
                            const std::string& prefix, reports::ModelComparison& comparison) {
  for (const auto& [name, sources] : tower_settings) {
    const std::optional<double> b = metadata.number(prefix + std::string(name));
    for (const std::string_view source : split(sources, " ")) {
      if (!b || !has_field(config, std::string(source))) continue;
      const auto a = field(config, std::string(source), 0.0);
      if (std::abs(a - *b) <= 1e-6 * std::abs(a)) continue;
      comparison.differences.push_back(
          {"setting", std::string(name), "", fmt::format("{:.7g} in A, {:.7g} in B", a, *b)});
    }
  }
}

}  // namespace

bool holds_a_tower(const GgufMetadata& metadata) {
  const std::string_view architecture = metadata.text("general.architecture").value_or("");
  return architecture == "clip" ||
         metadata.holds_only(fmt::format("{}.attention.causal", architecture), 0);
}

void compare_with_tower(const Json& config, const reference::Checkpoint& source,
                        const GgufMetadata& metadata, const TensorStore& tensors, size_t threads,
                        reports::ModelComparison& comparison) {
  std::string kind(metadata.text("general.architecture").value_or(""));
  const bool is_a_projector = kind == "clip";
  Json settings = config;
  if (is_a_projector) settings.update(field(config, "vision_config", Json::object()));
  compare_tower_settings(settings, metadata, is_a_projector ? "clip.vision." : kind + ".",
                         comparison);
  comparison.notes.emplace_back(
      "the activation, pooling and preprocessing are not compared; `check` judges them on a dump "
      "from lockstep-llama");
  if (is_a_projector) kind = metadata.text("clip.projector_type").value_or(kind);

  std::vector<reference::NamedWeight> own = stored_weights(source);
  std::erase_if(own, [&](const reference::NamedWeight& one) {
    return is_a_projector ? has_any(one.name, "text_model language_model lm_head")
                          : has_any(one.name, "pooler. cls.");
  });
  const bool is_plain = is_among(kind, plain_towers);
  compare_with_gguf_tensors(
      own, {tensors, GgufLayout(kind, is_plain ? RowOrder::AsInSource : RowOrder::Unknown)},
      threads, comparison);
}

}  // namespace lockstep
