#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace lockstep {

// The sites of the built-in families, in graph order. The parts of a mixture of experts are among
// them. Files hold the names, never these numbers.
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
  ExpertChoice,
  ExpertScores,
  ExpertWeights,
  ExpertsOut,
  SharedExpert,
  ExpertsSum,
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
    {SiteKind::ExpertChoice, "expert_choice"},
    {SiteKind::ExpertScores, "expert_scores"},
    {SiteKind::ExpertWeights, "expert_weights"},
    {SiteKind::ExpertsOut, "experts_out"},
    {SiteKind::SharedExpert, "shared_expert_out"},
    {SiteKind::ExpertsSum, "experts_sum"},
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

// What a site is called. It may be any text, and the built-in names also say how rows are laid out.
class SiteName {
 public:
  // NOLINTNEXTLINE(google-explicit-constructor): a kind stands for its name
  constexpr SiteName(SiteKind kind) : text_(info(kind).name), rank_(static_cast<size_t>(kind)) {}
  // A name that is not built in is kept until the program ends.
  explicit SiteName(std::string_view text);

  std::string_view text() const { return text_; }
  SiteLayout layout() const { return is_built_in() ? site_table[rank_].layout : SiteLayout::Flat; }
  // Its place among the built-in names. All others come after them.
  size_t rank() const { return rank_; }

  bool is_built_in() const { return rank_ < site_table.size(); }
  // The ids or their positions, which no op computes.
  bool is_input() const { return *this < SiteKind::Embed; }
  bool is_in_layers() const { return *this > SiteKind::Embed && !follows_layers(); }
  bool follows_layers() const { return is_built_in() && *this > SiteKind::LayerOut; }

  bool operator==(const SiteName& other) const { return std::is_eq(*this <=> other); }
  std::strong_ordering operator<=>(const SiteName& other) const {
    return is_built_in() || other.is_built_in() ? rank_ <=> other.rank_ : text_ <=> other.text_;
  }

 private:
  std::string_view text_;
  size_t rank_ = site_table.size();
};

// The names that mean the same in every model that has them.
namespace sites {
inline constexpr SiteName tokens = SiteKind::Tokens;
inline constexpr SiteName positions = SiteKind::Positions;
inline constexpr SiteName embed = SiteKind::Embed;
inline constexpr SiteName attn_scores = SiteKind::AttnScores;
inline constexpr SiteName attn_probs = SiteKind::AttnProbs;
inline constexpr SiteName layer_out = SiteKind::LayerOut;
inline constexpr SiteName logits = SiteKind::Logits;
}  // namespace sites

inline constexpr int no_layer = -1;

// A tensor that can be recorded.
struct Site {
  SiteName name = sites::tokens;
  int layer = no_layer;

  SiteLayout layout() const { return name.layout(); }
  // "logits" or "layers/3/q_rope".
  std::string path() const;

  bool operator==(const Site&) const = default;
  // The order in which a trace lists its sites, which for built-in names is graph order. Replay
  // follows its graph instead.
  std::strong_ordering operator<=>(const Site& other) const;
};

// Throws, suggesting the nearest of `others` and the built-in names.
[[noreturn]] void refuse_site_name(std::string_view name, std::span<const SiteName> others = {});

// These two take only built-in names.
SiteKind parse_site_kind(std::string_view name);
// Accepts "logits", "/layers/3/q_rope", "layers.3.q_rope" and "3:q_rope".
Site parse_site(std::string_view text);

// The same with any name that is safe in a path, such as "layers.3.mlp.router".
Site parse_open_site(std::string_view text);

}  // namespace lockstep
