#pragma once

#include <map>
#include <optional>
#include <vector>

#include "engine/model/site.hpp"
#include "engine/ops.hpp"
#include "reference/timeline.hpp"

namespace lockstep {

// What a fault needs while it changes an op: its value, and memory for the op to point at.
struct Planting {
  double value = 0;
  std::vector<int32_t> positions;
  std::vector<size_t> kv_head_of;
  std::vector<engine::KeyRange> visible;
  std::map<const std::byte*, std::vector<float>> weights;  // by the weight that they replace

  struct StaleCache {
    size_t written = 0;
    size_t kept = 0;  // from before the latest reset
  };
  std::map<const std::byte*, StaleCache> caches;  // by page
};

struct Fault {
  std::string_view name;
  std::string_view description;
  std::vector<SiteKind> sites;  // where it can be planted
  // Changes the op if it is of the kind that the fault concerns.
  void (*plant)(engine::Op& op, Planting& planting);
  std::optional<double> default_value = {};  // for a fault with a parameter
  bool counts = false;                       // the parameter is a whole number
  bool first_site_only = false;              // unless a site is named
  // For a fault in what is fed: changes a row, which follows `previous` in its sequence.
  void (*misfeed)(RowInfo& row, const RowInfo& previous, int32_t value) = nullptr;
};

const std::vector<Fault>& fault_table();

}  // namespace lockstep
