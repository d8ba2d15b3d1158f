#pragma once

#include <memory>
#include <optional>

#include "base/files.hpp"
#include "harness/models/any_model.hpp"

namespace lockstep {

// A dump of an encoder, an encoder-decoder, or a model that saw or heard. Which ops such a model
// runs depends on its inputs' shapes and masks, so it has no one graph. It gets that of the dump's
// own calls, in which the cached steps of a request are one uncached pass.
struct DumpOfCalls {
  std::filesystem::path model;
  std::shared_ptr<const ScratchFolder> scratch = std::make_shared<ScratchFolder>();

  std::filesystem::path graph() const { return scratch->path() / "graph.json"; }
  // For opening the model with that graph.
  SpecOptions with_graph(SpecOptions options) const {
    options.graph = graph();
    options.is_of_calls = true;
    return options;
  }
  // A dump of one step, with that graph's sites.
  std::filesystem::path joined() const { return scratch->path() / "dump"; }
};

// Whether its first step has one of a model's inputs, by the name that transformers gives it.
bool holds_calls(const std::filesystem::path& dump);

// None for any other trace. `model` is the one that the user gave, if any.
std::optional<DumpOfCalls> as_dump_of_calls(const std::filesystem::path& dump,
                                            const std::optional<std::string>& model,
                                            const SpecOptions& options);

}  // namespace lockstep
