#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep {

// The tensors that can be recorded, in graph order. Files hold the names, never these numbers.
enum class SiteKind {
  Tokens,
  Positions,
  Embed,
  AttnNorm,
  QProj,
  KProj,
  VProj,
  QNorm,
  KNorm,
  QRope,
  KRope,
  AttnScores,
  AttnProbs,
  AttnContext,
  OProj,
  AttnPostNorm,
  AttnResidual,
  FfnNorm,
  FfnGate,
  FfnUp,
  FfnAct,
  FfnDown,
  FfnPostNorm,
  LayerOut,
  FinalNorm,
  Logits,
};

// What a row is made of.
enum class SiteLayout {
  Flat,
  Heads,
  RotaryHeads,  // heads whose columns follow the model file's Q/K row order
  Keys,         // heads x keys, which grows with the context
};

struct SiteInfo {
  SiteKind kind;
  std::string_view name;
  SiteLayout layout = SiteLayout::Flat;
};

inline constexpr auto site_table = std::to_array<SiteInfo>({
    {SiteKind::Tokens, "tokens"},
    {SiteKind::Positions, "positions"},
    {SiteKind::Embed, "embed"},
    {SiteKind::AttnNorm, "attn_norm"},
    {SiteKind::QProj, "q_proj", SiteLayout::RotaryHeads},
    {SiteKind::KProj, "k_proj", SiteLayout::RotaryHeads},
    {SiteKind::VProj, "v_proj", SiteLayout::Heads},
    {SiteKind::QNorm, "q_norm", SiteLayout::RotaryHeads},
    {SiteKind::KNorm, "k_norm", SiteLayout::RotaryHeads},
    {SiteKind::QRope, "q_rope", SiteLayout::RotaryHeads},
    {SiteKind::KRope, "k_rope", SiteLayout::RotaryHeads},
    {SiteKind::AttnScores, "attn_scores", SiteLayout::Keys},
    {SiteKind::AttnProbs, "attn_probs", SiteLayout::Keys},
    {SiteKind::AttnContext, "attn_context", SiteLayout::Heads},
    {SiteKind::OProj, "o_proj"},
    {SiteKind::AttnPostNorm, "attn_post_norm"},
    {SiteKind::AttnResidual, "attn_residual"},
    {SiteKind::FfnNorm, "ffn_norm"},
    {SiteKind::FfnGate, "ffn_gate"},
    {SiteKind::FfnUp, "ffn_up"},
    {SiteKind::FfnAct, "ffn_act"},
    {SiteKind::FfnDown, "ffn_down"},
    {SiteKind::FfnPostNorm, "ffn_post_norm"},
    {SiteKind::LayerOut, "layer_out"},
    {SiteKind::FinalNorm, "final_norm"},
    {SiteKind::Logits, "logits"},
});

constexpr const SiteInfo& info(SiteKind kind) { return site_table[static_cast<size_t>(kind)]; }

constexpr bool is_layer_site(SiteKind kind) {
  return kind >= SiteKind::AttnNorm && kind <= SiteKind::LayerOut;
}

inline constexpr int no_layer = -1;

struct Site {
  SiteKind kind = SiteKind::Tokens;
  int layer = no_layer;

  std::string_view name() const { return info(kind).name; }
  SiteLayout layout() const { return info(kind).layout; }
  // "logits" or "layers/3/q_rope".
  std::string path() const;

  bool operator==(const Site&) const = default;
  std::strong_ordering operator<=>(const Site& other) const;  // graph order
};

// Throws, suggesting the nearest name.
SiteKind parse_site_kind(std::string_view name);

// Accepts "logits", "/layers/3/q_rope", "layers.3.q_rope" and "3:q_rope".
Site parse_site(std::string_view text);

}  // namespace lockstep
