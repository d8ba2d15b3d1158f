#include "harness/models/listed_gguf.hpp"

#include "base/checksum.hpp"
#include "model/model_files.hpp"
#include "model/tokenizer/readers.hpp"
#include "reference/import/ggml/importer.hpp"
#include "reference/import/ggml/stated_settings.hpp"

namespace lockstep {

ListedGguf::ListedGguf(const std::filesystem::path& model, const std::filesystem::path& listing)
    : metadata_(read_gguf_parts(model, store_)),
      architecture_(metadata_.text("general.architecture").value_or("")),
      settings_(Json{{"architecture", architecture_}}.dump(-1, ' ', false,
                                                           Json::error_handler_t::replace)),
      listing_(listing) {
  concerning(fmt::format("graph '{}'", listing.string()), [&] {
    const Json file = read_json_object(listing);
    id_ = checksum_of_bytes(file.dump());
    std::vector<reference::ggml::Entry> entries = reference::ggml::read_listing(file);
    reference::ggml::restore_stated_settings(entries, [&](std::string_view key) {
      return metadata_.number(fmt::format("{}.{}", architecture_, key));
    });
    length_ = field<size_t>(file, "length");
    graph_ = reference::ggml::Importer(entries, store_).run();
  });
}

const reference::Graph& ListedGguf::graph(size_t tokens) const {
  if (tokens <= length_) return graph_;
  throw Error("graph '{}': it is for up to {} tokens, and the input has {}; record a longer run",
              listing_.string(), length_, tokens);
}

GraphSource::Sizes ListedGguf::sizes() const {
  const auto layer_of = [](const reference::Node& node) { return node.site.layer; };
  const int layers = layer_of(*std::ranges::max_element(graph_, {}, layer_of)) + 1;
  return {static_cast<size_t>(layers), graph_.back().type.row().cols(),
          metadata_.count(architecture_ + ".context_length").value_or(0)};
}

TokenizerSpec ListedGguf::read_tokenizer() const { return read_gguf_tokenizer(metadata_); }

std::string ListedGguf::weights_id() const {
  constexpr size_t sampled_values = 1024;  // the first of each tensor
  Checksum checksum;
  for (const auto& [name, tensor] : store_.tensors) {
    if (tensor.type == nullptr || tensor.shape.empty()) continue;
    const size_t values = std::min(sampled_values, tensor.shape.back());
    checksum.add({tensor.data, std::min(tensor.bytes_left, bytes_for(tensor.type->type, values))});
  }
  return checksum.hex();
}

}  // namespace lockstep
