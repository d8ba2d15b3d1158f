#include "harness/changes/change.hpp"

#include <fmt/format.h>

namespace lockstep {

std::span<const Generator> generators() {
  using namespace changes;
  static constexpr auto all = std::to_array<Generator>({{listed},
                                                        {in_settings},
                                                        {in_attention},
                                                        {in_state},
                                                        {in_steps},
                                                        {in_weights},
                                                        {in_inputs},
                                                        {in_result},
                                                        {in_sums},
                                                        {in_order},
                                                        {in_rounding},
                                                        {in_intermediates},
                                                        {in_keys, true},

                                                        {in_hidden_ranges, true}});
  return all;
}

namespace changes {

std::string name_of(const reference::Node& node) {
  if (!node.is_site) {
    return node.site.layer == no_layer
               ? "an unnamed value"
               : fmt::format("an unnamed value in layer {}", node.site.layer);
  }
  std::string name = node.site.path();
  std::ranges::replace(name, '/', '.');
  return name;
}

std::string in_words(RowRange range) {
  if (range.size() == 1) return std::to_string(range.begin);
  return fmt::format("{}-{}", range.begin, range.end - 1);
}

std::vector<double> starts_around(double own) {
  std::vector<double> starts;
  for (const double factor :
       {-2.0, -1.0, -0.5, 1.0 / 256, 1.0 / 16, 0.25, 0.6, 1.0, 1.5, 4.0, 16.0, 256.0})
    starts.push_back(own * factor);
  // An epsilon may be off by many powers of ten.
  while (std::abs(starts.back()) < 1) starts.push_back(starts.back() * 16);
  return starts;
}

void change_input(Trial& trial, size_t input, const std::function<void(Matrix&)>& change) {
  const Matrix& all = *trial.inputs[input];
  Matrix values = reference::reads_history(trial.op, input) ? all : all.slice(trial.rows);
  change(values);
  trial.replace(input, std::move(values));
}

void change_result(Trial& trial, std::function<void(Matrix&)> change) {
  trial.needs_every_output = true;
  trial.instead = [&trial, change = std::move(change)] {
    Matrix values = trial.formula();
    change(values);
    return values;
  };
}

}  // namespace changes
}  // namespace lockstep
