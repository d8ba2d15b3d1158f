#include "harness/capture/llama_cpp/family_recorder.hpp"

#include <ggml-backend.h>

#include <bit>
#include <stdexcept>
#include <string_view>

namespace lockstep {
namespace {

const std::map<std::string, std::string> site_of_weight = {
    {"attn_norm", "attn_norm"},
    {"attn_q", "q_proj"},
    {"attn_k", "k_proj"},
    {"attn_v", "v_proj"},
    {"attn_q_norm", "q_norm"},
    {"attn_k_norm", "k_norm"},
    {"attn_output", "o_proj"},
    {"post_attention_norm", "attn_post_norm"},
    {"ffn_norm", "ffn_norm"},
    {"ffn_gate", "ffn_gate"},
    {"ffn_up", "ffn_up"},
    {"ffn_down", "ffn_down"},
    {"post_ffw_norm", "ffn_post_norm"},
    {"output_norm", "final_norm"}};

// "attn_q" for a node that reads blk.3.attn_q.weight or its bias.
std::string weight_of(const ggml_tensor& node) {
  if (node.op != GGML_OP_MUL_MAT && node.op != GGML_OP_MUL && node.op != GGML_OP_ADD) return "";
  std::string_view name = node.src[node.op == GGML_OP_MUL_MAT ? 0 : 1]->name;
  const size_t end = std::min(name.find(".weight"), name.find(".bias"));
  if (end == std::string_view::npos) return "";
  name = name.substr(0, end);
  return std::string(name.substr(name.find_last_of(".#") + 1));
}

std::vector<float> values_of(const ggml_tensor& node) {
  if (node.type != GGML_TYPE_F32 || !ggml_is_contiguous(&node))
    throw std::runtime_error(std::string(node.name).append(" is not a plain f32 tensor"));
  std::vector<float> values(static_cast<size_t>(ggml_nelements(&node)));
  ggml_backend_tensor_get(&node, values.data(), 0, ggml_nbytes(&node));
  return values;
}

bool holds_scores(const ggml_tensor& node) {
  const std::string_view name = node.name;
  return name.starts_with("kq-") || name.starts_with("kq_scaled");
}

}  // namespace

FamilyRecorder::FamilyRecorder(const char* folder, size_t heads, size_t kv_heads, bool keeps_scores)
    : Recorder(folder), heads_(heads), kv_heads_(kv_heads), keeps_scores_(keeps_scores) {}

void FamilyRecorder::finish_step(std::span<const float> logits) {
  flush();
  layer_ = -1;
  Recorder::finish_step(logits);
}

bool FamilyRecorder::wants(const ggml_tensor& node) {
  if (node.op == GGML_OP_SOFT_MAX || holds_scores(node)) return keeps_scores_;
  if (node.op == GGML_OP_RMS_NORM) return layer_ < 0;
  return node.op == GGML_OP_ROPE || node.op == GGML_OP_ADD || !weight_of(node).empty();
}

void FamilyRecorder::take(const ggml_tensor& node) {
  if (const std::string weight = weight_of(node); !weight.empty())
    return take_weighted(node, weight);
  switch (node.op) {
    case GGML_OP_RMS_NORM: sites_["embed"] = values_of(*node.src[0]); break;
    case GGML_OP_ROPE: sites_[node.name[0] == 'Q' ? "q_rope" : "k_rope"] = values_of(node); break;
    case GGML_OP_ADD:
      sites_[sites_.contains("ffn_norm") ? "layer_out" : "attn_residual"] = values_of(node);
      break;
    case GGML_OP_SOFT_MAX: take_softmax(node); break;
    default: sites_["attn_scores"] = values_of(node);
  }
}

void FamilyRecorder::take_weighted(const ggml_tensor& node, const std::string& weight) {
  if (weight == "attn_norm" || weight == "output_norm") {
    flush();
    layer_ = weight == "attn_norm" ? layer_ + 1 : -1;
  }
  if (site_of_weight.contains(weight)) sites_[site_of_weight.at(weight)] = values_of(node);
  if (weight == "attn_qkv")
    split(values_of(node), {{"q_proj", heads_}, {"k_proj", kv_heads_}, {"v_proj", kv_heads_}});
  if (node.op != GGML_OP_MUL_MAT) return;
  if (weight == "attn_output") sites_["attn_context"] = values_of(*node.src[1]);
  if (weight != "ffn_down") return;
  sites_["ffn_act"] = values_of(*node.src[1]);
  if (!sites_.contains("ffn_gate"))
    split(Values(sites_.at("ffn_up")), {{"ffn_gate", 1}, {"ffn_up", 1}});
}

// llama.cpp holds both as heads x rows x cache slots, and scales the scores inside its softmax.
void FamilyRecorder::take_softmax(const ggml_tensor& node) {
  const auto by_row = [&](const Values& values, float scale) {
    Values moved;
    for (size_t row = 0; row < rows(); ++row) {
      for (size_t head = 0; head < heads_; ++head) {
        const size_t first = (head * rows() + row) * static_cast<size_t>(node.ne[0]);
        for (size_t key = 0; key < length(); ++key) moved.push_back(scale * values.at(first + key));
      }
    }
    return moved;
  };
  sites_["attn_scores"] = by_row(sites_.at("attn_scores"), std::bit_cast<float>(node.op_params[0]));
  sites_["attn_probs"] = by_row(values_of(node), 1);
}

// Each part has its share of every row.
void FamilyRecorder::split(const Values& fused,
                           const std::vector<std::pair<const char*, size_t>>& parts) {
  size_t shares = 0;
  for (const auto& [site, share] : parts) {
    shares += share;
    sites_[site].clear();
  }
  const size_t unit = fused.size() / rows() / shares;
  const float* next = fused.data();
  for (size_t row = 0; row < rows(); ++row) {
    for (const auto& [site, share] : parts) {
      sites_[site].insert(sites_[site].end(), next, next + share * unit);
      next += share * unit;
    }
  }
}

void FamilyRecorder::flush() {
  for (const auto& [site, values] : sites_) write(layer_, site, values);
  sites_.clear();
}

}  // namespace lockstep
