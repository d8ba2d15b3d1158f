#pragma once

#include <functional>

#include "harness/commands/gate/manifest.hpp"
#include "reports/verdict.hpp"

namespace lockstep::gate {

struct Options {
  size_t shard = 1;  // counts from 1
  size_t shards = 1;
  bool updates = false;
  size_t threads = 1;
  // Writes a seeded model from the arguments of make-model, into a folder, and returns its path.
  std::function<std::filesystem::path(const std::vector<std::string>&,
                                      const std::filesystem::path&)>
      make_model;
};

// A case that cannot be judged is entered as an error, and the others still run.
reports::Verdict run(const Manifest& manifest, const Options& options);

}  // namespace lockstep::gate
