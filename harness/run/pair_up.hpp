#pragma once

#include "harness/models/any_model.hpp"

namespace lockstep {

// What to do with a dump's tensors of other names than ours.
struct PairingOptions {
  bool matches = false;  // even those that the dump does not list as its own
  bool may_fit = true;   // a gate does not
  std::optional<std::filesystem::path> map = {};
  std::optional<std::filesystem::path> saved_map = {};
  std::optional<QkOrder> qk_order = {};
  size_t threads = 1;

  bool is_asked_for() const { return matches || map || saved_map; }
  // The model's sites, as a dump is then read.
  KnownSites sites_of(const AnyModel& model, size_t tokens) const;
};

// Gives the trace sites for its loose tensors, if it has any.
std::unique_ptr<Trace> pair_up(std::unique_ptr<Trace> trace, const AnyModel& model,
                               const PairingOptions& options);

}  // namespace lockstep
