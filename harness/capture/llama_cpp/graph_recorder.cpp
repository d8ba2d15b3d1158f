#include "harness/capture/llama_cpp/graph_recorder.hpp"

#include <ggml-backend.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

namespace lockstep {
namespace {

using Node = GraphListing::Node;

// In the order of its axes, wherever it lies. Empty for a tensor in blocks.
std::vector<float> floats_of(const ggml_tensor& tensor) {
  if (tensor.type != GGML_TYPE_F32 && tensor.type != GGML_TYPE_F16 && tensor.type != GGML_TYPE_I32)
    return {};
  std::vector<char> bytes(ggml_nbytes(&tensor));
  ggml_backend_tensor_get(&tensor, bytes.data(), 0, bytes.size());
  const auto at = [&]<typename Stored>(size_t offset, Stored value) {
    std::memcpy(&value, &bytes[offset], sizeof value);
    return value;
  };
  std::vector<float> values;
  values.reserve(static_cast<size_t>(ggml_nelements(&tensor)));
  for (int64_t line = 0; line < ggml_nrows(&tensor); ++line) {
    size_t offset = 0;
    for (int64_t axis = 1, rest = line; axis < GGML_MAX_DIMS; rest /= tensor.ne[axis++])
      offset += static_cast<size_t>(rest % tensor.ne[axis]) * tensor.nb[axis];
    for (int64_t i = 0; i < tensor.ne[0]; ++i, offset += tensor.nb[0]) {
      if (tensor.type == GGML_TYPE_F32) values.push_back(at(offset, 0.0F));
      if (tensor.type == GGML_TYPE_I32) values.push_back(static_cast<float>(at(offset, int32_t{})));
      if (tensor.type == GGML_TYPE_F16)
        values.push_back(ggml_fp16_to_fp32(at(offset, ggml_fp16_t{})));
    }
  }
  return values;
}

// With the tokens first. Their axis is the one that is `rows` times as long as for one token. Empty
// if there is none.
std::vector<float> by_token(const ggml_tensor& tensor, const Node& of_one, size_t rows) {
  std::vector<float> values = floats_of(tensor);
  // A scan's result goes on with its last state.
  if (tensor.op == GGML_OP_SSM_SCAN || of_one.kind == "GATED_DELTA_NET") {
    values.resize(
        static_cast<size_t>(ggml_nelements(tensor.src[tensor.op == GGML_OP_SSM_SCAN ? 1 : 2])));
    return values;
  }
  size_t inner = 1;
  for (size_t axis = 0; axis < of_one.shape.size(); ++axis) {
    GraphListing::Extents shape = of_one.shape;
    inner *= static_cast<size_t>(shape[axis]);
    shape[axis] *= static_cast<int64_t>(rows);
    if (shape != std::to_array(tensor.ne)) continue;
    std::vector<float> moved;
    for (size_t row = 0; row < rows; ++row) {
      for (size_t first = row * inner; first < values.size(); first += rows * inner)
        moved.insert(moved.end(), &values[first], &values[first] + inner);
    }
    return moved;
  }
  return {};
}

bool is_ranking(const Node& node) { return node.op == GGML_OP_ARGSORT || node.op == GGML_OP_TOP_K; }
bool is_mask(const Node& leaf) { return leaf.name.find("mask") != std::string::npos; }

// How many keys a position sees, or -1 unless they are the latest ones. A slot is a position.
float keys_seen(std::span<const float> mask, size_t position) {
  const auto is_seen = [](float value) { return !std::isinf(value); };
  const auto count = static_cast<size_t>(std::ranges::count_if(mask, is_seen));
  const bool are_latest = position < mask.size() && count <= position + 1 &&
                          std::ranges::all_of(mask.subspan(position + 1 - count, count), is_seen);
  return are_latest ? static_cast<float>(count) : -1;
}

}  // namespace

GraphRecorder::GraphRecorder(const char* folder, GraphListing of_one_token)
    : Recorder(folder), listing_(std::move(of_one_token)) {
  for (size_t index = 0; index + 1 < listing_.nodes.size(); ++index) {
    if (listing_.nodes[index].op != GGML_OP_NONE)
      by_identity_[listing_.nodes[index].identity] = index;
  }
}

void GraphRecorder::start_step(std::span<const int32_t> tokens) {
  Recorder::start_step(tokens);
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  of_step_ = {};
  taken_in_step_.clear();
}

bool GraphRecorder::wants(const ggml_tensor& tensor) {
  const auto own = of_step_.add(tensor);
  const auto found = own ? by_identity_.find(of_step_.nodes[*own].identity) : by_identity_.end();
  if (found == by_identity_.end() || tensor.op == GGML_OP_CONT) return false;
  const Node& node = listing_.nodes[wanted_ = found->second];
  for (size_t slot = 0; slot < node.sources.size(); ++slot) {
    const bool is_target = slot == 1 && tensor.op == GGML_OP_CPY;
    if (node.sources[slot] && tensor.src[slot] != nullptr && !is_target)
      note_input(node.sources[slot]->node, *tensor.src[slot]);
  }
  if (const size_t ids = tensor.op == GGML_OP_MUL_MAT_ID ? node.sources[2]->node : 0;
      is_ranking(listing_.nodes[ids]) && !listing_.nodes[ids].site.empty() &&
      taken_in_step_.insert(ids).second) {
    ranking_ = ids;
    choice_ = tensor.src[2];
  }
  return !node.site.empty() && !is_ranking(node);
}

void GraphRecorder::note_input(size_t leaf, const ggml_tensor& input) {
  const Node& node = listing_.nodes[leaf];
  if (node.op != GGML_OP_NONE || !node.holds.empty() || !taken_in_step_.insert(leaf).second) return;
  const std::vector<float> values = floats_of(input);
  const auto keys = static_cast<size_t>(input.ne[0]);
  std::vector<float>& held = inputs_[leaf];
  if (is_mask(node) && values.size() >= rows() * keys) {
    for (size_t row = 0; row < rows(); ++row)
      held.push_back(
          keys_seen(std::span(values).subspan(row * keys, keys), length() - rows() + row));
  } else if (values.size() == rows()) {
    held.insert(held.end(), values.begin(), values.end());
  }
}

void GraphRecorder::take(const ggml_tensor& tensor) {
  const Node& node = listing_.nodes[wanted_];
  // To stop at a choice would break up a fused router. It stays in memory until the experts' last
  // product, and the input of that is always recorded.
  if (choice_ != nullptr)
    write_site(listing_.nodes[ranking_], floats_of(*std::exchange(choice_, nullptr)));
  write_site(node, by_token(tensor, node, rows()));
}

void GraphRecorder::write_site(const Node& node, std::span<const float> values) {
  if (values.empty()) return;
  const std::string name =
      node.layer ? "layers." + std::to_string(*node.layer) + "." + node.site : node.site;
  write(-1, name, values);
  if (length() == rows()) tensors_.push_back(name);
}

nlohmann::json GraphRecorder::graph() const {
  GraphListing listing = listing_;
  std::vector<float> positions(tokens_.size());
  std::iota(positions.begin(), positions.end(), 0.0F);
  for (const auto& [leaf, values] : inputs_) {
    Node& node = listing.nodes[leaf];
    if (values.size() != tokens_.size()) continue;
    if (is_mask(node)) {
      node.holds = "mask";
    } else if (values == positions && node.name.find("tokens") == std::string::npos) {
      node.holds = "positions";
    } else {
      const auto is_token = [](float value, int32_t id) { return value == static_cast<float>(id); };
      node.holds = std::ranges::equal(values, tokens_, is_token) ? "tokens" : "values";
    }
    if (node.holds == "mask" || node.holds == "values") node.by_position = values;
  }
  return {{"format", "lockstep-ggml-graph"},
          {"version", 1},
          {"length", tokens_.size()},
          {"nodes", listing.to_json()}};
}

}  // namespace lockstep
