#include "harness/conversion/gguf_settings.hpp"

#include "base/json_file.hpp"
#include "base/named.hpp"
#include "base/text.hpp"
#include "harness/conversion/gguf_layout.hpp"

namespace lockstep {
namespace {

struct GgufSetting {
  std::string_view name;     // after the architecture's
  std::string_view sources;  // its names in transformers; those with a colon are worked out
  // What a file without it means. If that is up to the architecture, nothing is compared.
  std::optional<double> when_absent = {};
};

constexpr auto gguf_settings = std::to_array<GgufSetting>({
    {"block_count", ":layers"},
    {"embedding_length", "hidden_size"},
    {"attention.head_count", "num_attention_heads", 0},
    {"attention.head_count_kv", ":kv_heads"},
    {"attention.layer_norm_rms_epsilon", ":epsilon"},
    {"attention.layer_norm_epsilon", ":epsilon"},
    {"attention.scale", "attention_multiplier"},
    {"attention.clamp_kqv", "clip_qkv", 0},
    {"attention.sliding_window", ":window", 0},
    {"attention.sliding_window_pattern", ":windowed_layers"},
    {"attention.recurrent_layers", ":recurrent_layers"},
    {"attention.rope_pattern", "no_rope_layers"},
    {"attention.indexer.top_k", "index_topk"},
    {"attn_logit_softcapping", "attn_logit_softcapping", 0},
    {"final_logit_softcapping", "final_logit_softcapping", 0},
    {"embedding_scale", "embedding_multiplier embedding_scale", 1},
    {"residual_scale", "residual_multiplier", 1},
    {"logit_scale", "logits_scaling logit_scale", 1},
    {"use_parallel_residual", "use_parallel_residual"},
    {"rope.dimension_count", ":rotated"},
    {"rope.freq_base", ":rope_theta", 10'000},
    {"rope.freq_base_swa", ":windowed_rope_theta"},
    {"rope.scaling.factor", ":factor", 1},
    {"rope.scaling.original_context_length", ":original_max_position_embeddings"},
    {"rope.scaling.yarn_attn_factor", ":attention_factor"},
    {"rope.scaling.yarn_beta_fast", ":beta_fast", 32},
    {"rope.scaling.yarn_beta_slow", ":beta_slow", 1},
    {"rope.scaling.yarn_truncate", ":truncate", 1},
    {"rope.scaling.yarn_log_multiplier", ":log_multiplier", 0},
    {"full_attention_interval", ":attention_interval"},
    {"expert_count", "num_local_experts num_experts n_routed_experts moe_num_experts", 0},
    {"expert_used_count", "num_experts_per_tok moe_k"},
    {"expert_group_count", "n_group"},
    {"expert_group_used_count", "topk_group"},
    {"expert_weights_norm", "norm_topk_prob route_norm"},
    {"expert_weights_scale",
     "routed_scaling_factor route_scale moe_routed_scaling_factor router_scaling_factor", 1},
    {"expert_gating_func", ":gating"},
});

// llama.cpp holds most of these to the tensors' shapes as it loads them. The rest change nothing
// for text, or are compared apart.
constexpr std::string_view harmless_in_gguf =
    "context_length vocab_size feed_forward_length attention.key_length attention.value_length "
    "attention.key_length_mla attention.value_length_mla attention.q_lora_rank "
    "attention.kv_lora_rank attention.indexer.head_count attention.indexer.key_length "
    "expert_feed_forward_length expert_shared_feed_forward_length expert_shared_count "
    "leading_dense_block_count interleave_moe_layer_step nextn_predict_layers shortconv.l_cache "
    "ssm.conv_kernel ssm.group_count ssm.inner_size ssm.state_size ssm.time_step_rank "
    "rope.scaling.type rope.scaling.finetuned rope.dimension_sections";

Json first_of(const Json& settings, std::string_view names) {
  for (const std::string_view name : split(names, " ")) {
    if (has_field(settings, std::string(name))) return settings[std::string(name)];
  }
  return nullptr;
}

// A number, or one for each layer.
std::vector<double> numbers_of(const Json& value) {
  std::vector<double> numbers;
  for (const Json& one : value) {
    if (one.is_number() || one.is_boolean())
      numbers.push_back(one.is_boolean() ? (one == true ? 1 : 0) : one.get<double>());
  }
  return numbers;
}

void add_rope(Json& own, size_t head_dim) {
  Json rope = field(own, "rope_parameters", Json::object());
  own[":windowed_rope_theta"] = first_of(field(rope, "sliding_attention", rope), "rope_theta");
  rope = field(rope, "full_attention", rope);
  for (const auto& [name, value] : rope.items()) own[":" + name] = value;
  own[":rope_type"] = field<std::string>(rope, "rope_type", "default");
  if (!has_field(own, ":original_max_position_embeddings"))
    own[":original_max_position_embeddings"] = first_of(own, "original_max_position_embeddings");
  if (own[":rope_type"] == "yarn")
    own[":log_multiplier"] = 0.1 * field(rope, "mscale_all_dim", 0.0);
  // A tensor holds the factors of these.
  if (own[":rope_type"] == "llama3" || own[":rope_type"] == "longrope") own[":factor"] = 1;
  const double share =
      own[":rope_type"] == "proportional" ? 1 : field(rope, "partial_rotary_factor", 1.0);
  if (!rope.empty())
    own[":rotated"] =
        field(own, "qk_rope_head_dim", std::floor(share * static_cast<double>(head_dim)));
}

Json settings_of(const reference::Description& source) {
  Json own = parse_python_json(source.settings);
  own[":epsilon"] =
      first_of(own, "rms_norm_eps layer_norm_eps layer_norm_epsilon norm_eps norm_epsilon");
  own[":kv_heads"] = first_of(own, "num_key_value_heads num_attention_heads");
  if (field(own, "multi_query", false)) own[":kv_heads"] = 1;
  add_rope(own, head_dim_of(source));
  const auto kinds = field(own, "layer_types", std::vector<std::string>());
  for (const std::string& kind : kinds)
    own[":windowed_layers"].push_back(kind.find("sliding") != std::string::npos);
  if (const auto full = std::ranges::find(kinds, "full_attention"); full != kinds.end())
    own[":attention_interval"] = full - kinds.begin() + 1;
  for (const std::string& kind : kinds)
    own[":recurrent_layers"].push_back(kind == "linear_attention");
  const bool has_window =
      kinds.empty() || std::ranges::count(own[":windowed_layers"], Json(true)) > 0;
  own[":window"] = has_window ? first_of(own, "sliding_window sliding_window_size") : Json();
  // A router scores by a softmax (1) or a sigmoid (2).
  if (const Json stated = first_of(own, "scoring_func score_func");
      stated == "softmax" || stated == "sigmoid") {
    own[":gating"] = stated == "softmax" ? 1 : 2;
  } else if (const auto is_sigmoid = source.routes_by_sigmoid()) {
    own[":gating"] = *is_sigmoid ? 2 : 1;
  }
  return own;
}

// A hybrid's list has 0 for the layers of another kind.
bool agree(const std::vector<double>& a, const std::vector<double>& b) {
  const auto is_near = [](double x, double y) { return std::abs(x - y) <= 1e-6 * std::abs(x); };
  if (a.size() > 1)
    return b.size() >= a.size() && std::equal(a.begin(), a.end(), b.begin(), is_near);
  return std::ranges::all_of(
      b, [&](double value) { return is_near(a[0], value) || (b.size() > 1 && value == 0); });
}

}  // namespace

void compare_with_gguf_settings(const reference::Description& source, const GgufMetadata& metadata,
                                const TensorStore& tensors, reports::ModelComparison& comparison) {
  Json own = settings_of(source);
  const std::string prefix = fmt::format("{}.", metadata.text("general.architecture").value_or(""));
  own[":layers"] = field(own, "num_hidden_layers", source.layers) +
                   metadata.count(prefix + "nextn_predict_layers").value_or(0);
  // Latent attention in llama.cpp has one head of keys, which all the others share.
  if (metadata.number(prefix + "attention.key_length_mla")) own[":kv_heads"] = 1;
  const auto differ = [&](std::string_view name, const auto& a, const auto& b) {
    comparison.differences.push_back(
        {"setting", std::string(name), "", fmt::format("{} in A, {} in B", a, b)});
  };

  for (const GgufSetting& setting : gguf_settings) {
    const std::string key = prefix + std::string(setting.name);
    std::vector<double> a = numbers_of(first_of(own, setting.sources));
    std::vector<double> b = metadata.numbers(key);
    const bool is_stated = !b.empty();
    if (setting.when_absent && !is_stated) b = {*setting.when_absent};
    if (a.empty() && setting.when_absent && agree({*setting.when_absent}, b)) continue;
    if (a.empty() && is_stated) {
      comparison.gaps.push_back(fmt::format("A states nothing that B's {} could be held to", key));
    } else if (!a.empty() && !b.empty() && !agree(a, b)) {
      differ(setting.name, fmt::format("{:.7g}", fmt::join(a, ",")),
             is_stated ? fmt::format("{:.7g}", fmt::join(b, ",")) : "none");
    }
  }

  const std::string kind = own[":rope_type"];
  std::string_view in_b = metadata.text(prefix + "rope.scaling.type").value_or("none");
  if (tensors.tensors.contains("rope_freqs.weight"))
    in_b = kind == "proportional" ? "proportional" : "llama3";
  if (tensors.tensors.contains("rope_factors_long.weight")) in_b = "longrope";
  if (in_b != (kind == "default" ? "none" : kind)) differ("rope.scaling.type", kind, in_b);

  for (const std::string& key : metadata.keys()) {
    const std::string_view name = std::string_view(key).substr(std::min(prefix.size(), key.size()));
    if (key.starts_with(prefix) && find_named(gguf_settings, name) == nullptr &&
        !is_among(name, harmless_in_gguf))
      comparison.gaps.push_back(fmt::format("B's setting {} was not compared", key));
  }
}

}  // namespace lockstep
