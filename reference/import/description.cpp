#include "reference/import/description.hpp"

#include <fmt/ranges.h>

#include <set>

#include "reference/import/node_reader.hpp"
#include "reference/import/program_reader.hpp"

namespace lockstep::reference {
namespace {

AssembledWeight read_weight(const Json& entry, const NodeSources& earlier,
                            const Checkpoint& checkpoint) {
  if (!has_field(entry, "tensor")) {
    std::vector<WeightView> parts;
    for (const Json& part : list_in(entry, "parts")) parts.push_back(earlier.view_in(part));
    return AssembledWeight(std::move(parts));
  }
  const auto name = field<std::string>(entry, "tensor");
  const QuantisedTensor* quantised = checkpoint.find_quantised(name);
  const auto stored = checkpoint.store.tensors.find(name);
  if (quantised == nullptr && stored == checkpoint.store.tensors.end())
    throw Error("tensor '{}' is missing from the model", name);
  const std::vector<size_t>& own = quantised != nullptr ? quantised->shape : stored->second.shape;
  if (const auto shape = field<std::vector<size_t>>(entry, "shape"); shape != own) {
    throw Error("tensor '{}' has shape [{}] where the graph needs [{}]", name, fmt::join(own, ", "),
                fmt::join(shape, ", "));
  }
  if (quantised != nullptr) return {name, quantised->values};
  const AssembledWeight whole = concerning(fmt::format("tensor '{}'", name),
                                           [&] { return AssembledWeight(name, stored->second); });
  if (!has_field(entry, "plus")) return whole;
  const auto values = whole.rows_as_stored(0, 1, whole.size());
  if (!values) throw Error("tensor '{}' must hold floats", name);
  return {name, transformed(*values, [plus = field<double>(entry, "plus")](double value) {
            return value + plus;
          })};
}

// Calls read(entry) for each entry of a list, and says which one an error concerns.
template <typename Read>
void for_each_entry(const Json& file, const std::string& noun, const Read& read) {
  size_t index = 0;
  for (const Json& entry : list_in(file, noun + "s"))
    concerning(fmt::format("{} {}", noun, index++), [&] { read(entry); });
}

NodeSources weights_in(const Json& file, size_t layers, const Checkpoint& checkpoint) {
  NodeSources sources{{}, {}, layers};
  for_each_entry(file, "weight", [&](const Json& entry) {
    sources.weights.push_back(
        std::make_shared<AssembledWeight>(read_weight(entry, sources, checkpoint)));
  });
  return sources;
}

const Json& shortest_for(size_t tokens, const Json& file) {
  const Json* shortest = &file;
  if (!has_field(file, "shorter")) return *shortest;
  for (const Json& one : list_in(file, "shorter")) {
    if (field<size_t>(one, "length") < tokens) break;
    if (list_in(one, "nodes").empty() ||
        field<size_t>(one["nodes"].back(), "width") != field<size_t>(file["nodes"].back(), "width"))
      throw Error("a shorter graph does not end as the whole one does");
    shortest = &one;
  }
  return *shortest;
}

}  // namespace

struct Description::Content {
  Json json;
};

Description::Description(std::string_view text)
    : content_(std::make_shared<Content>(Content{parse_json_object(text)})) {
  const Json& json = content_->json;
  if (!has_field(json, "format") || json["format"] != "lockstep-graph")
    throw Error("this is no graph file; `lockstep describe` writes one");
  if (const auto version = field<size_t>(json, "version"); version != graph_format_version) {
    throw Error("format version {} is not supported; this release reads {}", version,
                graph_format_version);
  }
  model_type = field<std::string>(json, "model_type");
  config = field<std::string>(json, "config");
  settings = field<std::string>(json, "settings", "");
  maker = field(json, "maker", "transformers " + field<std::string>(json, "transformers", ""));
  doubt = field<std::string>(json, "doubt", "");
  if (has_field(json, "code")) code = field<std::map<std::string, std::string>>(json, "code");
  layers = index_in(json, "layers", most_layers + 1).value_or(0);
  context = field<size_t>(json, "context");
  length = field<size_t>(json, "length");
  const Json& all = list_in(json, "nodes");
  nodes = all.size();
  if (nodes == 0) throw Error("it has no nodes");
  if (has_field(all.back(), "shape")) {
    vocab = 1;  // it takes no tokens, and each row has the id 0
  } else if (field<std::string>(all.back(), "site", "") != sites::logits.text() ||
             has_field(all.back(), "layer") || field<size_t>(all.back(), "heads") != 0) {
    throw Error("its last node must give the logits");
  } else {
    vocab = field<size_t>(all.back(), "width");
  }
  if (vocab == 0) throw Error("its logits are empty");
  std::set<std::string> unknown;
  for (const Json& node : all) {
    if (field<std::string>(node, "op") == "unknown")
      unknown.insert(field<std::string>(node, "name"));
  }
  unknown_ops.assign(unknown.begin(), unknown.end());
}

std::vector<NamedWeight> Description::parameters_over(const Checkpoint& checkpoint) const {
  const NodeSources sources = weights_in(content_->json, layers, checkpoint);
  std::vector<NamedWeight> all;
  for_each_entry(content_->json, "parameter", [&](const Json& entry) {
    const WeightView view = sources.view_in(field<Json>(entry, "values"));
    const std::string& tensor = view.weight->first_tensor();
    const QuantisedTensor* quantised = checkpoint.find_quantised(tensor);
    const WeightTypeInfo* type =
        quantised != nullptr ? nullptr : checkpoint.store.tensors.at(tensor).type;
    all.push_back({field<std::string>(entry, "name"), view.as_matrix(view.shape.back()),
                   quantised != nullptr
                       ? quantised->values
                       : CodedWeight(Weight{type != nullptr ? type->type : WeightType::F32}),
                   field(entry, "adds_one", false)});
  });
  return all;
}

bool Description::computes_as(const Description& other) const {
  const auto ops_of = [](const Json& file) {
    Json all = file["nodes"];
    for (Json& node : all) {
      node.erase("weights");
      for (Json& setting : node) {
        if (has_field(setting, "weight")) setting = nullptr;
      }
    }
    return std::pair(all, file["programs"]);
  };
  return ops_of(content_->json) == ops_of(other.content_->json);
}

std::optional<bool> Description::routes_by_sigmoid() const {
  const Json& all = content_->json["nodes"];
  const auto choice = std::ranges::find(
      all, "expert_choice", [](const Json& node) { return field<std::string>(node, "role", ""); });
  if (choice == all.end()) return std::nullopt;
  auto node = choice;
  while (node != all.begin() && node->at("op") != "linear") --node;
  for (; node != all.end() && node->at("op") != "indexed_linear"; ++node) {
    if (node->at("op") == "program" &&
        content_->json["programs"].at(field<size_t>(*node, "program")).dump().find("sigmoid") !=
            std::string::npos)
      return true;
  }
  return false;
}

size_t Description::length_for(size_t tokens) const {
  return field<size_t>(shortest_for(tokens, content_->json), "length");
}

Graph Description::graph_over(const Checkpoint& checkpoint, size_t tokens) const {
  const Json& json = shortest_for(tokens, content_->json);
  NodeSources sources = weights_in(json, layers, checkpoint);
  for_each_entry(json, "program", [&](const Json& entry) {
    sources.programs.push_back(std::make_shared<Program>(read_program(entry)));
  });
  Graph graph;
  std::set<Site> taken;
  for_each_entry(json, "node", [&](const Json& entry) {
    graph.push_back(read_node(entry, sources, graph));
    if (!taken.insert(graph.back().site).second)
      throw Error("'{}' comes twice", graph.back().site.path());
  });
  checkpoint.add_schemes(graph);
  return graph;
}

}  // namespace lockstep::reference
