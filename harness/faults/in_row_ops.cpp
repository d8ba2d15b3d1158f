#include <algorithm>

#include "harness/faults/faults.hpp"

// Faults in the embedding, norms, activation and residuals.
namespace lockstep::faults {
namespace {

using S = SiteKind;

void plant_embed_scale(engine::Embed& op, Planting& planting) {
  op.scale = static_cast<float>(planting.value);
}

void plant_eps(engine::RmsNorm& op, Planting& planting) {
  op.eps = static_cast<float>(planting.value);
}

void plant_gain_offset(engine::RmsNorm& op, Planting& /*planting*/) {
  op.gain_offset = 1 - op.gain_offset;
}

void gain_offset(reference::RmsNorm& op, Trial& /*trial*/, const Guess& guess,
                 const Clue& /*clue*/) {
  op.gain_offset += guess.variant == 0 ? 1 : -1;
}

void plant_skipped_norm(engine::RmsNorm& op, Planting& planting) {
  if (planting.site.name != S::QNorm && planting.site.name != S::KNorm) return;
  planting.then_change(op.out, [input = planting.read(op.in)](Matrix& out) { out = input; });
}

void plant_swapped_gate(engine::GatedActivation& op, Planting& /*planting*/) {
  std::swap(op.gate, op.up);
}

// The choices follow Activation, and end in one that no supported model has.
constexpr double relu = 3;

void gate_by_relu(const Matrix& gate, const Matrix& up, Matrix& out) {
  for (size_t row = out.rows.begin; row < out.rows.end; ++row) {
    for (size_t i = 0; i < out.cols; ++i) out[row][i] = std::max(gate[row][i], 0.0) * up[row][i];
  }
}

void plant_activation(engine::GatedActivation& op, Planting& planting) {
  if (planting.value == relu) {
    planting.then_change(op.out, [gate = planting.read(op.gate), up = planting.read(op.up)](
                                     Matrix& out) { gate_by_relu(gate, up, out); });
  } else if (std::isnan(planting.value)) {
    op.kind = op.kind == Activation::Silu ? Activation::Gelu : Activation::Silu;
  } else {
    op.kind = static_cast<Activation>(planting.value);
  }
}

void plant_normed_residual(engine::Add& op, Planting& planting) { op.a = planting.normed; }

}  // namespace

std::vector<Fault> in_row_ops() {
  return {
      {.name = "embed-scale",
       .description = "multiplies the embedding by another factor",
       .advice =
           "Gemma scales the embedding by the root of the hidden size; other families do not.",
       .shows_at = "embed",
       .sites = {S::Embed},
       .parameter = {{.name = "factor", .usual = 2}},
       .plant = plant_in<engine::Embed, plant_embed_scale>},
      {.name = "norm-eps",
       .description = "normalises with another epsilon",
       .advice = "Look for a default that stands in for the model's rms_norm_eps.",
       .shows_at = "a norm",
       .sites = norms,
       .parameter = {{.name = "epsilon", .usual = 1e-3}},
       .plant = plant_in<engine::RmsNorm, plant_eps>},
      {.name = "norm-gain-offset",
       .description = "confuses the gain with 1 + gain",
       .advice = "Gemma's safetensors hold gain - 1, and its GGUF files the gain itself.",
       .shows_at = "a norm",
       .sites = norms,
       .plant = plant_in<engine::RmsNorm, plant_gain_offset>,
       .suppose = suppose_in<reference::RmsNorm, gain_offset>,
       .variants = {"its gain is too large by 1", "its gain is too small by 1"}},
      {.name = "qk-norm-skipped",
       .description = "leaves out the norm of each head",
       .advice = "Look at whether the loader reads q_norm and k_norm, which come before RoPE.",
       .shows_at = "q_norm, k_norm",
       .sites = {S::QNorm, S::KNorm},
       .plant = plant_in<engine::RmsNorm, plant_skipped_norm>},
      {.name = "gate-up-swapped",
       .description = "activates the wrong branch",
       .advice = "Look at the order of the halves of a fused matrix, or of w1 and w3.",
       .shows_at = "ffn_act",
       .sites = {S::FfnAct},
       .plant = plant_in<engine::GatedActivation, plant_swapped_gate>},
      {.name = "activation-kind",
       .description = "uses another activation",
       .advice = "Look at how hidden_act is read; gelu_pytorch_tanh is not the exact GELU.",
       .shows_at = "ffn_act",
       .sites = {S::FfnAct},
       .parameter = {{.name = "activation",
                      .kind = Parameter::Kind::Choice,
                      .choices = {"silu", "gelu", "gelu-tanh", "relu"}}},
       .plant = plant_in<engine::GatedActivation, plant_activation>},
      {.name = "residual-normed",
       .description = "adds to the normalised input instead of the stream",
       .advice = "Look for a norm that overwrites its input before the residual is taken.",
       .shows_at = "a residual",
       .sites = {S::AttnResidual, S::LayerOut},
       .plant = plant_in<engine::Add, plant_normed_residual>},
  };
}

}  // namespace lockstep::faults
