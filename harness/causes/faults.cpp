#include "harness/causes/faults.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/named.hpp"
#include "harness/causes/narrow_types.hpp"

namespace lockstep {
namespace {

std::vector<Fault> list_faults() {
  using enum SiteKind;
  using enum Parameter::Kind;
  const std::vector norms = {AttnNorm, QNorm, KNorm, AttnPostNorm, FfnNorm, FfnPostNorm, FinalNorm};
  const std::vector projections = {QProj, KProj, VProj, OProj, FfnGate, FfnUp, FfnDown, Logits};
  const std::vector in_layers(projections.begin(), projections.end() - 1);
  std::vector with_weights = projections;
  with_weights.insert(with_weights.begin(), Embed);
  const std::vector rotated = {QRope, KRope};
  const std::vector in_scores = {AttnScores, AttnContext};
  const std::vector in_probs = {AttnProbs, AttnContext};
  std::vector anywhere = {AttnContext};
  for (const SiteInfo& site : site_table) {
    if (site.kind >= Embed && site.kind != AttnContext &&
        (site.kind < ExpertChoice || site.kind > ExpertsSum))
      anywhere.push_back(site.kind);
  }
  std::vector<std::string_view> type_names(narrow_types.size());
  std::ranges::transform(narrow_types, type_names.begin(), &NarrowType::name);
  const Parameter position{"position", Count, 2, 1};
  // clang-format off
  return {
    // The ids and positions.
    {"token-repeated", "feeds the previous token again",
     "Look at how the input buffer is refilled between forward calls.", "tokens", {}, position},
    {"bos-missing", "leaves out the BOS token",
     "Look at the tokenizer's option to add special tokens.", "tokens"},
    {"bos-doubled", "feeds the BOS token twice",
     "Look for a chat template and a tokenizer that both add it.", "tokens"},
    {"sampled-wrong-row", "samples from another row of the logits than the last",
     "Look at the offset into the logits after a call of several rows.", "tokens"},
    {"sampled-impossible", "samples an id that its settings exclude",
     "Look at which row of the logits the sampler reads, at how sorted places become ids again, "
     "and at the order of its cuts.", "tokens"},
    {"token-not-fed", "feeds another id than the one that it chose",
     "Look at how chosen ids go back to their sequences when a batch is reordered.", "tokens"},
    {"positions-gap", "skips or repeats a position",
     "Look at the counter of past tokens; if this was a reset, record a rewind.",
     "positions", {}, position},
    {"tokenizer-differs", "turns text into other ids than the model's tokenizer does",
     "Look at which tokenizer files it loads, at the pre-tokenizer that a GGUF file names, and at "
     "whether it adds BOS.", "tokens"},
    {"template-differs", "turns a chat into another prompt than the model's template does",
     "Look for a template that overrides the model's, or for a built-in one in its place.",
     "tokens"},
    {"stop-differs", "ends a reply at other ids than the model's",
     "Look at eos_token_id in generation_config.json, which may list more than config.json.",
     "tokens"},
    // The embedding, norms, activations and residuals.
    {"embed-scale", "multiplies the embedding by another factor",
     "Gemma scales the embedding by the root of the hidden size; other families do not.",
     "embed", {Embed}, {{"factor", Real, 2}}},
    {"norm-eps", "normalises with another epsilon",
     "Look for a default that stands in for the model's rms_norm_eps.",
     "a norm", norms, {{.name = "epsilon", .usual = 1e-3, .may_be_zero = true}}},
    {"norm-gain-offset", "confuses the gain with 1 + gain",
     "Gemma's safetensors hold gain - 1, and its GGUF files the gain itself.", "a norm", norms},
    {"qk-norm-skipped", "leaves out the norm of each head",
     "Look at whether the loader reads q_norm and k_norm, which come before RoPE.",
     "q_norm, k_norm", {QNorm, KNorm}},
    {"gate-up-swapped", "activates the wrong branch",
     "Look at the order of the halves of a fused matrix, or of w1 and w3.", "ffn_act", {FfnAct}},
    {"activation-kind", "uses another activation",
     "Look at how hidden_act is read; gelu_pytorch_tanh is not the exact GELU.",
     "ffn_act", {FfnAct},
     {{"activation", Choice, {}, -INFINITY, {"silu", "gelu", "gelu-tanh", "relu"}}}},
    {"residual-normed", "adds to the normalised input instead of the stream",
     "Look for a norm that overwrites its input before the residual is taken.",
     "a residual", {AttnResidual, LayerOut}},
    // Projections.
    {"weight-transposed", "reads an [out, in] matrix as [in, out]",
     "Look at the product's transpose flags and strides; GGUF lists a shape's axes in reverse.",
     "a projection", projections},
    {"weight-wrong-layer", "uses another layer's matrix",
     "Look at the layer's offset into the weights, and for names sorted as text.",
     "a projection", in_layers, {{"layer", Count, {}, 0}}},
    {"tail-skipped", "skips the tail of a product",
     "Look at what follows the vectorised loop, or at a grid size that is rounded down.",
     "a projection", projections, {{"count", Count, 4}}},
    {"bias-dropped", "forgets the bias",
     "Look at whether the loader reads the bias tensors.", "a projection", projections},
    {"dequant-nibble-order", "takes a block's nibbles as neighbours, where they are 16 apart",
     "In a block of 32, byte j holds value j in its low nibble and value j + 16 in its high one.",
     "a projection", projections},
    {"dequant-offset", "forgets the zero point of quantised weights",
     "Look at the dequantiser: Q4_0 subtracts 8 from a level, and other types have a minimum.",
     "a projection", projections},
    {"head-tied", "uses the embedding, though the model has its own output matrix",
     "Look at how the loader decides that lm_head.weight or output.weight is absent.",
     "logits", {Logits}},
    // Quantised checkpoints and adapters.
    {"scale-dropped", "leaves out a scale of quantised weights",
     "Look at whether the loader reads the scale's tensor, and whether the kernel applies it.",
     "a projection", projections, {}, {.may_be_a_factor = true}},
    {"scale-inverted", "takes the reciprocal of a scale of quantised weights",
     "Despite its name weight_scale_inv multiplies, while weight_global_scale divides.",
     "a projection", projections, {}, {.may_be_a_factor = true}},
    {"scale-wrong-axis", "takes the scales of quantised weights along the wrong axis",
     "GPTQ and AWQ store scales as [groups, out], and the other formats as [out, groups].",
     "a projection", projections, {}, {.may_be_a_factor = true}},
    {"zero-point-wrong", "has the wrong zero point for quantised weights",
     "GPTQ's first format stores each zero point less 1; gptq_v2 and AWQ store it as it is.",
     "a projection", projections, {}, {.may_be_a_factor = true}},
    {"packing-order", "unpacks the levels of quantised weights in the wrong order",
     "Most formats put the first level in a word's lowest bits. AWQ packs 0, 2, 4, 6, 1, 3, 5, "
     "7, and bitsandbytes the high nibble first.",
     "a projection", projections, {}, {.may_be_a_factor = true}},
    {"group-index-ignored", "takes a group's inputs to lie together, where g_idx scatters them",
     "With desc_act, input i has the scale and zero point of group g_idx[i].",
     "a projection", projections, {}, {.may_be_a_factor = true}},
    {"adapter-scale", "weighs an adapter wrongly, or leaves it out",
     "LoRA's update counts lora_alpha / r times, or lora_alpha / sqrt(r) times with use_rslora.",
     "a projection", projections, {{"factor"}}, {.may_be_a_factor = true}},
    // RoPE.
    {"rope-pairing", "rotates the wrong pairs",
     "Llama's GGUF files reorder Q and K so that neighbours pair up; Hugging Face weights pair "
     "halves.", "RoPE", rotated},
    {"rope-theta", "uses another RoPE base",
     "Look for a default or an override that stands in for the model's rope_theta.",
     "RoPE", rotated, {{"RoPE base", Real, 50000, 2}}},
    {"rope-scaling", "ignores the model's frequency scaling",
     "Look at whether the loader reads rope_scaling, or GGUF's rope_freqs tensor.",
     "RoPE", rotated},
    {"rope-same-position", "gives every row of a step the first row's position",
     "Look for a decode kernel that is used for prefill without adding the row's index.",
     "RoPE", rotated},
    {"rope-position-restart", "counts each step's positions from 0",
     "Look at whether the number of cached tokens is added to the positions.", "RoPE", rotated},
    {"rope-position-offset", "shifts the positions by a constant",
     "Look for a position that counts from 1, or that counts padding.",
     "RoPE", rotated, {{"offset", Count, 1}}},
    {"rope-low-precision", "rounds the angle to 16 bits",
     "Keep positions and frequencies in f32; casting a whole model rounds its inv_freq too.",
     "RoPE", rotated, {{"type", Choice, 0, -INFINITY, {"bf16", "f16"}}}},
    // Attention.
    {"attn-scale", "scales the scores by another factor",
     "Look for a scale that is left out, applied twice, or taken from the hidden size.",
     "attention", in_scores, {{"scale", Real, 1}}},
    {"softcap-missing", "leaves out the soft cap",
     "Look at whether the kernel takes a cap at all; many fused ones do not.",
     "attention, logits", {AttnScores, AttnContext, Logits}},
    {"gqa-mapping", "gives head h the KV head h mod n, where h / group is meant",
     "Look at how KV heads are repeated: each in turn, not the whole set.",
     "attention", in_scores},
    {"mask-missing", "lets a row see the later rows of its step",
     "Look at whether prefill gets a causal mask.", "attention", in_probs},
    {"mask-offset", "builds the causal mask as if the cache were empty",
     "Shift the mask's diagonal by the cached tokens; PyTorch's is_causal does not.",
     "attention", in_scores},
    {"window-ignored", "attends past the sliding window",
     "Look at whether the loader reads sliding_window, and at which layers have it.",
     "attention", in_probs},
    {"softmax-unstable", "does not subtract the highest score, and overflows",
     "Subtract each row's highest score before exp().", "attention", in_probs},
    // The cache.
    {"cache-overread", "attends to unwritten, zeroed slots past the end",
     "Look at the length that attention is given, and at whether padding is masked.",
     "attention", in_probs, {{"slots", Count, 4, 0}}},
    {"cache-stride", "advances the cache by one element instead of one row",
     "Look at the write offset, which is the position times the width of a row.",
     "attention", in_scores},
    {"cache-stale", "still sees the rows from before a reset",
     "Look at what a reset clears: the cache's length as well as the position.",
     "attention", in_scores},
    {"cache-k-as-v", "reads keys where values are meant",
     "Look at the pointer or offset of the value cache.",
     "attn_context", {AttnContext}, {}, {.spares_scores = true}},
    // Mixtures of experts.
    {"routed-scale", "does not multiply the routed experts by routed_scaling_factor just once",
     "Look for the factor both in the router and after the experts, or in neither.",
     "a router's weights, or the experts' sum", {ExpertWeights, ExpertsOut},
     {}, {.may_be_a_factor = true}},
    {"topk-unnormalised", "does not make the chosen experts' weights add up to 1",
     "Look at how norm_topk_prob is read, and whether the softmax follows the choice.",
     "a router's weights", {ExpertWeights}},
    {"topk-normalised", "makes the chosen experts' weights add up to 1, which the model does not",
     "Look at how norm_topk_prob is read.", "a router's weights", {ExpertWeights, ExpertScores}},
    {"router-bias-in-weights",
     "weighs the experts by their scores with the correction bias in them",
     "The bias decides only which experts are chosen; take the weights without it.",
     "a router's weights", {ExpertScores}},
    {"shared-expert-dropped", "leaves out the shared expert",
     "Look at whether the loader reads its tensors, and whether its result is added.",
     "the sum of routed and shared experts", {ExpertsSum}},
    // What only replies show.
    {"temperature-applied", "takes its logprobs at another temperature than is stated",
     "Look at whether logprobs are taken before or after the sampler divides by the temperature.",
     "logits", {}, {{.name = "temperature", .lowest = 0.01}}},
    {"other-weights", "runs other weights than the model's",
     "Give the very file or folder that it serves, and any adapter. If that is so already, "
     "`bisect --serve` finds the layer.", "logits", {}, {{"bits", Count}}},
    // Before a tower.
    {"preprocessing-differs", "turns a file into other pixels or features than the model's processor does",
     "Compare each step with the model's preprocessor_config.json.", "pixel_values or input_features"},
    // Range and precision.
    {"fp16-overflow", "stores a value above 65504 in f16",
     "Keep this value in f32 or bf16, or scale it down first.", "any site", anywhere},
    {"precision-lower", "is right for a coarser precision than it is held to",
     "If that is meant, say so with --precision, --kv or --profile.",
     "any site", anywhere, {{"type", Choice, {}, -INFINITY, type_names}}, {.may_be_meant = true}},
    // The general causes.
    {"quantised", "quantises weights or inputs more coarsely than is declared",
     "If it is meant to, state how with --weights and --activations.",
     "a projection", with_weights, {}, {.generality = 9, .may_be_meant = true}},
    {"wrong-constant", "has another value or sign for a constant",
     "Look for a setting that is not read from the model, or that is applied twice.",
     "any site", {}, {{"value"}}, {.generality = 10, .may_be_a_factor = true}},
    {"wrong-function", "applies another function",
     "Compare this step with the model's own code; a similar model may differ in it.",
     "any site", {}, {}, {.generality = 6}},
    {"op-skipped", "leaves out an op",
     "Look for a branch that passes over it, a loop that ends early, or a result that is not "
     "used.", "any site", {}, {}, {.generality = 2}},
    {"wrong-weight", "uses another of the model's tensors",
     "Look at the name or offset by which the loader finds this tensor.",
     "an op with weights", {}, {}, {.generality = 5}},
    {"wrong-input", "gives an op another input",
     "Look at the buffer that is passed in, and at the offset of each row and sequence in it.",
     "any site", {}, {}, {.generality = 8}},
    {"wrong-keys", "reads other keys, values or state than it should",
     "Look at the cache's length, page table and offsets, and at when a state is stored.",
     "attention, or a recurrent layer", {}, {}, {.generality = 1}},
    {"partial-sum", "sums over only some of the terms",
     "Look for a missing all-reduce, or for parts of a split sum that overwrite each other.",
     "a product or a sum", {}, {}, {.generality = 3}},
    {"permuted", "has values in another order",
     "Look at the strides, reshapes and transposes around this op.",
     "any site", {}, {}, {.generality = 7}},
    {"not-written", "does not write some outputs",
     "Look at the kernel's bounds and grid size, and at whether its launch failed.",
     "any site", {}, {}, {.generality = 4, .is_often_partial = true}},
  };
  // clang-format on
}

}  // namespace

std::string Parameter::text_of(double value) const {
  if (kind == Kind::Choice) return std::string(choices.at(static_cast<size_t>(value)));
  return fmt::format("{:.7g}", value);
}

reports::Cause Fault::as_cause(std::string evidence, double value, std::optional<double> own,
                               std::vector<std::string> details) const {
  reports::Cause cause{std::string(name),
                       fmt::format("the engine {}", description),
                       std::move(evidence),
                       std::string(advice),
                       {}};
  if (parameter && !std::isnan(value)) {
    const auto setting = [&](double one) {
      return reports::Setting{parameter->text_of(one), parameter->kind != Parameter::Kind::Choice};
    };
    cause.parameter = {std::string(parameter->name), setting(value),
                       own ? std::optional(setting(*own)) : std::nullopt};
    // A general cause must first say what the value is of.
    details.insert(
        details.begin() + (is_general() && !details.empty() ? 1 : 0),
        fmt::format("{} {}{}", parameter->name, parameter->text_of(value),
                    own ? fmt::format(", the model says {}", parameter->text_of(*own)) : ""));
  }
  std::erase(details, "");
  if (!details.empty()) cause.summary += fmt::format(" ({})", fmt::join(details, "; "));
  return cause;
}

const std::vector<Fault>& fault_table() {
  static const std::vector<Fault> table = list_faults();
  return table;
}

const Fault& fault_named(std::string_view name) {
  if (const Fault* fault = find_named(fault_table(), name)) return *fault;
  throw Error("unknown fault '{}'; did you mean '{}'? `lockstep faults` lists them", name,
              nearest_name(fault_table(), name));
}

}  // namespace lockstep
