#include "harness/capture/llama_cpp/choosing_sites.hpp"

#include <algorithm>
#include <regex>
#include <set>

namespace lockstep {
namespace {

using Node = GraphListing::Node;

bool is_among(ggml_op op, std::initializer_list<ggml_op> ops) {
  return std::ranges::count(ops, op) > 0;
}

class Chooser {
 public:
  explicit Chooser(std::vector<Node>& nodes)
      : nodes_(nodes), readers_(nodes.size()), has_no_rows_(nodes.size()) {
    for (size_t index = nodes.size(); index-- > 0;) {
      const bool is_used = index + 1 == nodes.size() || !readers_[index].empty() ||
                           is_among(nodes[index].op, {GGML_OP_SET_ROWS, GGML_OP_CPY});
      for (const auto& source : nodes[index].sources) {
        if (source && is_used) readers_[source->node].insert(index);
      }
    }
  }

  void run(Observe observe) {
    std::map<std::pair<std::optional<int>, std::string>, size_t> uses;
    for (size_t index = 0; index < nodes_.size(); ++index) {
      Node& node = nodes_[index];
      const std::string label = place(node);
      has_no_rows_[index] = lacks_rows(node);
      node.site.clear();
      if (observe == Observe::Logits || !can_be_recorded(index) ||
          (observe == Observe::Kept && !is_kept(index)))
        continue;
      const size_t use = ++uses[{node.layer, label}];
      node.site = use == 1 ? label : label + "." + std::to_string(use);
    }
    nodes_.back().site = "logits";
    nodes_.back().layer.reset();
  }

 private:
  const Node* source_of(const Node& node, size_t slot) const {
    return slot < node.sources.size() && node.sources[slot] ? &nodes_[node.sources[slot]->node]
                                                            : nullptr;
  }

  // Sets its layer, and returns what to call it: llama.cpp's name or its weight's, and its op.
  std::string place(Node& node) {
    static const std::regex of_node(R"((.*?)(?:-(\d+))?(?: \(.*)?)");
    static const std::regex of_weight(R"((?:blk\.(\d+)\.)?(.*?)(?:\.weight)?)");
    std::smatch parts;
    std::regex_match(node.name, parts, of_node);
    // llama.cpp names its fused ops by the size of a call.
    const bool is_named =
        !parts.str(1).empty() && !node.name.starts_with("node_") && !node.name.starts_with("__");
    std::string label = is_named ? parts.str(1) : "";
    std::optional<int> layer;
    if (parts[2].matched) layer = std::stoi(parts[2]);
    std::optional<int> of_sources;
    for (size_t slot = 0; slot < node.sources.size(); ++slot) {
      const Node* source = source_of(node, slot);
      if (source != nullptr) of_sources = std::max(of_sources, source->layer);
      if (source == nullptr || source->holds != "weights") continue;
      std::regex_match(source->name, parts, of_weight);
      if (parts[1].matched) layer = std::stoi(parts[1]);
      if (label.empty()) label = parts[2];
    }
    const bool ends_the_model = label == "norm" || label.starts_with("result_");
    if (of_sources) of_sources = std::max(of_sources, latest_layer_);
    if (node.op != GGML_OP_NONE) node.layer = layer || ends_the_model ? layer : of_sources;
    if (node.layer) latest_layer_ = node.layer;
    if (label == "l_out" && node.layer) return "layer_out";
    if (label == "result_norm" && !node.layer) return "final_norm";
    std::string op = node.kind;
    for (char& letter : op) letter = static_cast<char>(std::tolower(letter));
    static const std::regex unsafe(R"([^\w.]+|^\d+\.)");
    return label.empty() ? "ggml." + op : std::regex_replace(label, unsafe, "_") + "." + op;
  }

  // What follows from a cache has its shape, until attention or a scan has been through it.
  bool lacks_rows(const Node& node) const {
    if (node.op == GGML_OP_NONE) return node.holds == "cache";
    if (is_among(node.op, {GGML_OP_FLASH_ATTN_EXT, GGML_OP_SSM_CONV, GGML_OP_SSM_SCAN}) ||
        node.kind == "GATED_DELTA_NET")
      return false;
    if (node.op == GGML_OP_MUL_MAT && source_of(node, 1)->op == GGML_OP_SOFT_MAX) return false;
    const bool passes_it_on =
        is_among(node.op, {GGML_OP_MUL_MAT, GGML_OP_SCALE, GGML_OP_UNARY, GGML_OP_SOFT_MAX,
                           GGML_OP_GET_ROWS, GGML_OP_CONT, GGML_OP_CPY, GGML_OP_CONCAT});
    return passes_it_on && has_no_rows_[node.sources[0]->node];
  }

  bool is_read_by(size_t index, std::initializer_list<ggml_op> ops) const {
    return std::ranges::any_of(readers_[index],
                               [&](size_t reader) { return is_among(nodes_[reader].op, ops); });
  }

  bool can_be_recorded(size_t index) const {
    const Node& node = nodes_[index];
    if (is_among(node.op, {GGML_OP_ARGSORT, GGML_OP_TOP_K}))
      return is_read_by(index, {GGML_OP_MUL_MAT_ID});
    // The scores of a router's groups hold infinities.
    return !has_no_rows_[index] && !readers_[index].empty() && node.kind != "FILL" &&
           !is_among(node.op, {GGML_OP_NONE, GGML_OP_CONT, GGML_OP_CPY, GGML_OP_SET_ROWS});
  }

  // A router is fused whole, and its choice is read where the experts take it.
  bool is_kept(size_t index) const {
    if (is_among(nodes_[index].op, {GGML_OP_ARGSORT, GGML_OP_TOP_K})) return true;
    if (nodes_[index].name.starts_with("ffn_moe_probs") ||
        nodes_[index].name.starts_with("ffn_moe_weights"))
      return false;
    const auto feeds_a_product = [&](const auto& self, size_t node) -> bool {
      return is_read_by(node, {GGML_OP_MUL_MAT, GGML_OP_MUL_MAT_ID, GGML_OP_FLASH_ATTN_EXT}) ||
             std::ranges::any_of(readers_[node], [&](size_t reader) {
               return nodes_[reader].op == GGML_OP_CONT && self(self, reader);
             });
    };
    return readers_[index].size() > 1 || feeds_a_product(feeds_a_product, index);
  }

  std::vector<Node>& nodes_;
  std::vector<std::set<size_t>> readers_;  // those that the logits or a cache need
  std::vector<bool> has_no_rows_;
  std::optional<int> latest_layer_;
};

}  // namespace

void choose_sites(std::vector<Node>& nodes, Observe observe) { Chooser(nodes).run(observe); }

}  // namespace lockstep
