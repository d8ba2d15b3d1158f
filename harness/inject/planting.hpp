#pragma once

#include <map>

#include "engine/backend.hpp"
#include "model/model.hpp"
#include "reference/graph/graph.hpp"

namespace lockstep {

// What a fault has at hand while it changes an op on its way to a backend.
struct Planting {
  const Model& model;
  const reference::Graph& graph;
  engine::Backend& backend;
  Precision precision;
  double value = 0;

  Site site = {};
  engine::Rows normed = {};               // the input of the latest attention or feed-forward block
  std::function<void()> afterwards = {};  // runs once the op has

  // Memory for the op to point at.
  std::vector<int32_t> positions = {};
  std::vector<double> frequencies = {};
  std::vector<size_t> kv_head_of = {};
  std::vector<engine::KeyRange> visible = {};
  std::map<const std::byte*, std::vector<float>> weights = {};  // by the weight that they replace

  struct StaleCache {
    size_t written = 0;
    size_t kept = 0;  // from before the latest reset
  };
  std::map<const std::byte*, StaleCache> caches = {};  // by page

  Matrix read(engine::Rows rows) const {
    Matrix values({0, rows.count}, rows.width);
    std::ranges::copy(backend.read(rows), values.values.begin());
    return values;
  }
  void write(engine::Rows rows, const Matrix& values) const {
    backend.write(rows, std::vector<float>(values.values.begin(), values.values.end()));
  }
  // Changes `rows` once the op has run.
  void then_change(engine::Rows rows, std::function<void(Matrix&)> change) {
    afterwards = [this, rows, change = std::move(change)] {
      Matrix values = read(rows);
      change(values);
      write(rows, values);
    };
  }
};

// A row on its way into an engine, with the ids that are meant to go before and after it.
struct Feeding {
  RowInfo& row;
  Token previous;
  Token next;
  int32_t value;
};

// What a run must be given for a planted fault to show.
enum class Needs { Nothing, Reset, SpareSlots, Bos, Samples };

// How one fault of harness/causes/faults.cpp is planted.
struct Planter {
  std::string_view name;
  void (*plant)(engine::Op& op, Planting& planting) = nullptr;
  bool first_site_only = false;  // it goes into the first of the fault's sites, unless one is named
  Needs needs = Needs::Nothing;
  void (*misfeed)(const Feeding& feeding) = nullptr;
};

// Null for a fault in code that no backend has.
const Planter* find_planter(std::string_view fault);

std::span<const Planter> planters_in_attention();

// For a fault that concerns one kind of op.
template <typename Target, void (*Change)(Target&, Planting&)>
void plant_in(engine::Op& op, Planting& planting) {
  if (auto* target = std::get_if<Target>(&op)) Change(*target, planting);
}

}  // namespace lockstep
