#include "reference/import/ggml/importer.hpp"

namespace lockstep::reference::ggml {
namespace {

using Kind = Value::Kind;

// The mask is the engine's own, and so is taken on trust.
void take_mask(const Importer& in, const Operand& mask, AttentionShape& shape) {
  if (mask.value.kind != Kind::Input) throw NotKnown("attention with a computed mask");
  const std::vector<double>& seen = in.entries[mask.value.index].by_position;
  const auto fits = [&](size_t window, size_t chunk) {
    for (size_t position = 0; position < seen.size(); ++position) {
      const size_t keys = chunk > 0 ? position % chunk + 1 : std::min(position + 1, window);
      if (seen[position] != static_cast<double>(keys)) return false;
    }
    return !seen.empty();
  };
  if (fits(SIZE_MAX, 0)) return;
  const size_t most = seen.empty() ? 0 : place_of(std::ranges::max(seen), seen.size());
  if (most > 0 && fits(most, 0)) {
    shape.window = most;
  } else if (most > 0 && fits(0, most)) {
    shape.chunk = most;
  } else {
    throw NotKnown("attention whose mask is neither causal, a window nor chunks");
  }
}

// Heads past a power of two take the slopes that lie between the others.
std::vector<double> alibi_slopes(size_t heads, double largest_bias) {
  const size_t regular = std::bit_floor(heads);
  std::vector<double> slopes;
  for (size_t head = 0; head < heads; ++head) {
    const double place =
        head < regular ? static_cast<double>(head + 1) : static_cast<double>(head - regular) + 0.5;
    slopes.push_back(std::exp2(-largest_bias * place / static_cast<double>(regular)));
  }
  return slopes;
}

// The first `width` values of each head that a token writes to the cache.
size_t cached_heads(Importer& in, size_t cache, size_t heads, size_t width) {
  if (!in.written.contains(cache)) throw NotKnown("attention over a cache that it does not write");
  const size_t whole = in.node_of(in.written.at(cache));
  const size_t stride = in.width_of(whole) / heads;
  Importer::require(stride >= width);
  return in.node_of({{Kind::Rows, whole}, {0, {width, heads, 1, 1}, {1, stride, 0, 0}}});
}

// `weighing` is the fused op or the softmax, which has the mask, and the sinks in the given slot.
Value attend(Importer& in, const Value& scores, const Operand& values, const Entry& weighing,
             size_t mask_slot, size_t sinks_slot) {
  if (values.value.kind != Kind::Cache) throw NotKnown("attention without a cache");
  if (!Importer::has_source(weighing, mask_slot)) throw NotKnown("attention without a mask");
  const size_t value_dim = in.entry().shape[0];
  const size_t heads = View::dense(in.entry().shape).size() / value_dim;
  Importer::require(heads % scores.kv_heads == 0 && in.width_of(scores.index) % heads == 0);
  AttentionShape shape{.heads = heads,
                       .kv_heads = scores.kv_heads,
                       .head_dim = in.width_of(scores.index) / heads,
                       .scale = scores.scale,
                       .cap = scores.cap,
                       .other_value_dim = value_dim,
                       .has_engines_order = true};
  if (weighing.real(1) > 0) shape.slopes = alibi_slopes(heads, weighing.real(1));
  take_mask(in, in.source(weighing, mask_slot), shape);
  if (Importer::has_source(weighing, sinks_slot)) {
    shape.sinks = in.matrix_of(in.source(weighing, sinks_slot)).row(0);
    Importer::require(shape.sinks.size() == heads);
  }
  const std::vector inputs{scores.index,
                           cached_heads(in, scores.cache, shape.kv_heads, shape.head_dim),
                           cached_heads(in, values.value.index, shape.kv_heads, value_dim)};
  return {Kind::Rows, in.add(Attention{shape}, inputs, {value_dim, heads, 1, 1})};
}

Value scores_of(Importer& in, const Operand& queries, const Operand& keys) {
  if (keys.value.kind != Kind::Cache) throw NotKnown("attention without a cache");
  return {Kind::Scores, in.node_of(queries), keys.value.index, keys.view.shape[2]};
}

std::optional<Value> fused(Importer& in) {
  Value scores = scores_of(in, in.source(0), in.source(1));
  scores.scale = in.entry().real(0);
  scores.cap = in.entry().real(2);
  return attend(in, scores, in.source(2), in.entry(), 3, 4);
}

std::optional<Value> product_with_cache(Importer& in) {
  if (in.source(0).value.kind != Kind::Cache) return std::nullopt;
  const Operand other = in.source(1);
  if (other.value.kind != Kind::Scores) return scores_of(in, other, in.source(0));
  if (!other.value.softmax) throw NotKnown("attention without a softmax");
  return attend(in, other.value, in.source(0), in.entries[*other.value.softmax], 1, 2);
}

// A factor, a cap or the softmax.
std::optional<Value> on_scores(Importer& in) {
  Value scores = in.source(0).value;
  if (scores.kind != Kind::Scores) return std::nullopt;
  const Entry& entry = in.entry();
  const bool is_tanh = entry.op == "TANH";
  if (scores.softmax || (is_tanh && scores.cap != 0) || (entry.op == "SCALE" && entry.real(1) != 0))
    throw NotKnown("ggml's {} at this place in attention", entry.op);
  scores.scale *= is_tanh ? 1 : entry.real(0);
  scores.cap = is_tanh ? 1 : scores.cap * entry.real(0);
  if (entry.op == "SOFT_MAX") scores.softmax = static_cast<size_t>(&entry - in.entries.data());
  return scores;
}

std::optional<Value> write_to_cache(Importer& in) {
  const Value cache = in.source(2).value;
  if (cache.kind != Kind::Cache) return std::nullopt;
  in.written[cache.index] = in.source(0);
  return cache;
}

// The mask of sparse attention. The graph file says which keys it has shown.
std::optional<Value> computed_mask(Importer& in) {
  return Value{Kind::Input, static_cast<size_t>(&in.entry() - in.entries.data())};
}

constexpr auto attention_table = std::to_array<Rule>({{"FLASH_ATTN_EXT", fused},
                                                      {"MUL_MAT", product_with_cache},
                                                      {"SCALE", on_scores},
                                                      {"TANH", on_scores},
                                                      {"SOFT_MAX", on_scores},
                                                      {"TOP_K_MASK", computed_mask},
                                                      {"SET_ROWS", write_to_cache}});

}  // namespace

std::span<const Rule> attention_rules() { return attention_table; }

}  // namespace lockstep::reference::ggml
