#include "harness/models/described_folder.hpp"

#include <bit>

#include "base/checksum.hpp"
#include "base/json_file.hpp"
#include "harness/models/describer.hpp"
#include "harness/models/own_code.hpp"
#include "harness/trace/identity.hpp"
#include "model/hf_config.hpp"
#include "model/hf_quantisation.hpp"
#include "model/safetensors.hpp"
#include "model/tokenizer/readers.hpp"

namespace lockstep {
namespace {

void add_samples(Checksum& checksum, const TensorStore& store, bool takes_any_type) {
  constexpr size_t sampled_values = 1024;  // of each tensor
  for (const auto& [name, tensor] : store.tensors) {
    if ((tensor.type == nullptr && !takes_any_type) || std::ranges::count(tensor.shape, 0) > 0)
      continue;
    const reference::Elements stored(tensor);
    std::vector<double> values(std::min(stored.size(), sampled_values));
    // An odd stride does not keep to one column.
    const size_t stride = (stored.size() / values.size() - 1) | 1;
    for (size_t i = 0; i < values.size(); ++i) values[i] = stored[i * stride];
    checksum.add(std::as_bytes(std::span(values)));
  }
}

void require_same_code(const std::map<std::string, std::string>& of_graph,
                       const std::filesystem::path& folder) {
  std::map<std::string, std::string> now = checksums_of_code(folder);
  for (const auto& [file, checksum] : of_graph) {
    if (now[file] != checksum)
      throw Error("the model's {} has changed since the graph was made; run describe again", file);
  }
}

}  // namespace

DescribedFolder::DescribedFolder(std::filesystem::path folder,
                                 std::optional<std::filesystem::path> stored_graph,
                                 bool trusts_remote_code, const reference::Adapter* adapter)
    : folder_(std::move(folder)),
      stored_graph_(std::move(stored_graph)),
      trusts_remote_code_(trusts_remote_code),
      settings_(concerning(
          "config.json",
          [&] { return arithmetic_settings(MappedFile(folder_ / "config.json").text()); })),
      store_(read_safetensors_folder(folder_)),
      checkpoint_(store_, read_quantisation(folder_)),
      adapter_(adapter) {}

const reference::Description& DescribedFolder::description(size_t tokens) const {
  if (!description_ || description_->length < tokens)
    concerning(source_in_words(), [&] { load(tokens); });
  return *description_;
}

const reference::Graph& DescribedFolder::graph(size_t tokens) const {
  const reference::Description& own = description(tokens);
  return *concerning(source_in_words(), [&] { return &graph_of(own, tokens); });
}

std::string DescribedFolder::source_in_words() const {
  return stored_graph_ ? fmt::format("graph '{}'", stored_graph_->string())
                       : fmt::format("model '{}'", folder_.string());
}

const reference::Graph& DescribedFolder::graph_of(const reference::Description& description,
                                                  size_t tokens) const {
  const size_t length = description.length_for(tokens);
  if (!graphs_.contains(length)) {
    reference::Graph graph = description.graph_over(checkpoint_, tokens);
    if (adapter_ != nullptr) adapter_->apply_to(graph);
    graphs_[length] = std::move(graph);
  }
  return graphs_.at(length);
}

void DescribedFolder::load(size_t tokens) const {
  std::optional<reference::Description> found;
  const auto take = [&](std::string_view text) {
    found.emplace(text);
    id_ = checksum_of_bytes(text);
  };
  if (stored_graph_) {
    const MappedFile file(*stored_graph_);
    file.reject_placeholder();
    take(file.text());
    if (found->code && !found->code->empty()) require_same_code(*found->code, folder_);
  } else {
    // Lengths go in powers of two, so that the cache serves many inputs.
    constexpr size_t shortest = 64;
    DescribeRequest request{folder_, std::bit_ceil(std::max(tokens, shortest)), false,
                            trusts_remote_code_, &checkpoint_};
    take(describe_with_transformers(request));
    request.may_pass_context = true;
    if (found->length < tokens) take(describe_with_transformers(request));
  }
  if (found->length < tokens) {
    throw Error(
        "it is for up to {} tokens, and the input has {}; run describe with --max-tokens {}",
        found->length, tokens, tokens);
  }
  if (const std::string own = arithmetic_settings(found->config); own != settings_)
    throw Error("it is of another configuration than the model ({})",
                first_difference(own, settings_));
  graphs_.clear();
  graph_of(*found, tokens);
  description_ = std::move(found);
}

std::string DescribedFolder::weights_id() const {
  Checksum checksum;
  add_samples(checksum, store_, !checkpoint_.quantised().empty());
  if (adapter_ != nullptr) {
    add_samples(checksum, adapter_->store(), false);
    checksum.add(std::as_bytes(std::span(adapter_->settings())));
  }
  return checksum.hex();
}

GraphSource::Sizes DescribedFolder::sizes() const {
  const reference::Description& any = description(1);
  return {any.layers, any.vocab, any.context};
}

GraphOrigin DescribedFolder::origin() const {
  const reference::Description& any = description(1);
  const bool ran_own_code = any.code && !any.code->empty();
  GraphOrigin origin{fmt::format("{}{}", any.maker, ran_own_code ? reference::with_own_code : ""),
                     id_, any.doubt};
  if (!ran_own_code && has_own_code(folder_)) {
    origin.doubt =
        any.code
            ? own_code_left_aside
            : "the folder's own code, to which the stored graph is not tied; run describe again";
  }
  return origin;
}

TokenizerSpec DescribedFolder::read_tokenizer() const {
  return concerning("tokenizer.json",
                    [&] { return read_tokenizer_json(folder_ / "tokenizer.json"); });
}

}  // namespace lockstep
