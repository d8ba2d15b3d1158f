#include "harness/faults/faults.hpp"

#include <fmt/format.h>

#include "base/named.hpp"

namespace lockstep {

std::string Parameter::text_of(double value) const {
  if (kind == Kind::Choice) return std::string(choices.at(static_cast<size_t>(value)));
  return fmt::format("{:.7g}", value);
}

const std::vector<Fault>& fault_table() {
  using namespace faults;
  static const std::vector<Fault> table = [] {
    std::vector<Fault> all;
    for (const auto part : {in_feeding, in_row_ops, in_products, in_formats, in_rope, in_attention,
                            in_cache, in_routing, in_precision, in_quantising, in_general}) {
      for (Fault& fault : part()) all.push_back(std::move(fault));
    }
    return all;
  }();
  return table;
}

const Fault& fault_named(std::string_view name) {
  return require_named(fault_table(), name, "fault");
}

std::vector<Guess> faults::geometric(double low, double high, double factor, size_t variant) {
  std::vector<Guess> guesses{{low, variant}};
  while (guesses.back().value < high) guesses.push_back({guesses.back().value * factor, variant});
  return guesses;
}

std::vector<Guess> faults::each_of(size_t count) {
  std::vector<Guess> guesses(count);
  for (size_t i = 0; i < count; ++i) guesses[i].value = static_cast<double>(i);
  return guesses;
}

}  // namespace lockstep
