#include "harness/capture/llama_cpp/graph_listing.hpp"

#include <ggml-backend.h>

#include <algorithm>
#include <ranges>

namespace lockstep {
namespace {

using Extents = GraphListing::Extents;

bool is_view(const ggml_tensor& tensor) {
  return tensor.op == GGML_OP_VIEW || tensor.op == GGML_OP_RESHAPE ||
         tensor.op == GGML_OP_PERMUTE || tensor.op == GGML_OP_TRANSPOSE;
}

Extents shape_of(const ggml_tensor& tensor) { return std::to_array(tensor.ne); }

// The scheduler calls a copy for another device DEVICE#NAME#NUMBER, and cuts a long name short.
std::string name_before_copying(std::string_view name) {
  const size_t start = name.find('#') + 1;
  return std::string(start == 0 ? name : name.substr(start, name.find('#', start) - start));
}

size_t values_in(const ggml_tensor& tensor, size_t bytes) {
  return bytes / ggml_type_size(tensor.type) * static_cast<size_t>(ggml_blck_size(tensor.type));
}

std::string contents_of(const ggml_tensor& leaf) {
  const auto usage = leaf.buffer != nullptr ? ggml_backend_buffer_get_usage(leaf.buffer)
                                            : GGML_BACKEND_BUFFER_USAGE_COMPUTE;
  if (usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS) return "weights";
  return usage == GGML_BACKEND_BUFFER_USAGE_COMPUTE ? "" : "cache";
}

}  // namespace

GraphListing::Source GraphListing::root_of(const ggml_tensor& tensor) {
  if (roots_.contains(&tensor)) return roots_[&tensor];
  const std::string name = name_before_copying(tensor.name);
  if (name != tensor.name) {
    for (const ggml_tensor* original : std::views::reverse(seen_)) {
      const bool is_cut = std::string_view(tensor.name).size() + 1 == GGML_MAX_NAME;
      const std::string_view own = original->name;
      if ((is_cut ? own.starts_with(name) : own == name) && shape_of(*original) == shape_of(tensor))
        return roots_[&tensor] = source_of(*original);
    }
  }
  const std::string holds = contents_of(tensor);
  nodes.push_back({.kind = "NONE",
                   .name = name,
                   .shape = shape_of(tensor),
                   .identity = {std::hash<std::string>()(holds.empty() ? "" : name), 0},
                   .holds = holds});
  return roots_[&tensor] = {nodes.size() - 1};
}

GraphListing::Source GraphListing::source_of(const ggml_tensor& tensor) {
  const ggml_tensor* root = &tensor;
  while (is_view(*root)) root = root->src[0];
  Source source = root_of(*root);
  const auto bytes = static_cast<const char*>(tensor.data) - static_cast<const char*>(root->data);
  source.offset += values_in(tensor, static_cast<size_t>(bytes));
  source.shape = shape_of(tensor);
  for (size_t axis = 0; axis < source.strides.size(); ++axis) {
    const bool is_in_blocks = axis == 0 && tensor.nb[axis] == ggml_type_size(tensor.type);
    source.strides[axis] =
        is_in_blocks ? 1 : static_cast<int64_t>(values_in(tensor, tensor.nb[axis]));
  }
  return source;
}

std::optional<size_t> GraphListing::add(const ggml_tensor& tensor) {
  seen_.push_back(&tensor);
  if (is_view(tensor)) return std::nullopt;
  Node node{tensor.op,
            ggml_op_desc(&tensor),
            tensor.name,
            shape_of(tensor),
            {std::begin(tensor.op_params), std::end(tensor.op_params)}};
  size_t hash = std::hash<std::string>()(node.kind);
  for (const ggml_tensor* source : tensor.src) {
    node.sources.push_back(source != nullptr ? std::optional(source_of(*source)) : std::nullopt);
    constexpr size_t odd_factor = 1'000'003;
    if (source != nullptr)
      hash = hash * odd_factor + nodes[node.sources.back()->node].identity.first;
  }
  // A copy may be there only in calls of some sizes, so what reads it looks through it.
  if (tensor.op == GGML_OP_CONT) hash = nodes[node.sources[0]->node].identity.first;
  node.identity = {hash, tensor.op == GGML_OP_CONT ? SIZE_MAX : repeats_[hash]++};
  while (!node.sources.empty() && !node.sources.back()) node.sources.pop_back();
  nodes.push_back(std::move(node));
  roots_[&tensor] = {nodes.size() - 1};
  return nodes.size() - 1;
}

// Tensors without values are left out.
nlohmann::json GraphListing::to_json() const {
  auto list = nlohmann::json::array();
  std::map<size_t, size_t> numbers;
  for (const Node& node : nodes) {
    if (std::ranges::count(node.shape, 0) > 0) continue;
    numbers[static_cast<size_t>(&node - nodes.data())] = list.size();
    auto sources = nlohmann::json::array();
    for (const std::optional<Source>& source : node.sources) {
      sources.push_back(nullptr);
      if (!source || !numbers.contains(source->node) || std::ranges::count(source->shape, 0) > 0)
        continue;
      sources.back() = {{"node", numbers[source->node]},
                        {"offset", source->offset},
                        {"shape", source->shape},
                        {"strides", source->strides}};
    }
    nlohmann::json& entry = list.emplace_back(nlohmann::json{
        {"op", node.kind}, {"name", node.name}, {"shape", node.shape}, {"sources", sources}});
    if (!node.settings.empty()) entry["settings"] = node.settings;
    if (!node.holds.empty()) entry["holds"] = node.holds;
    if (!node.by_position.empty()) entry["by_position"] = node.by_position;
    if (node.layer) entry["layer"] = *node.layer;
    if (!node.site.empty()) entry["site"] = node.site;
  }
  return list;
}

}  // namespace lockstep
