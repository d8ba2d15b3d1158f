#include "harness/causes/generators/key_sums.hpp"

#include "harness/numerics/noise.hpp"

namespace lockstep::generators {
namespace {

// The most wrong first, as many as have about this many values.
std::vector<size_t> wrong_heads(const Suspect& suspect, size_t row, size_t heads) {
  constexpr size_t enough_values = 128;
  const size_t width = suspect.actual.cols / heads;
  std::multimap<double, size_t, std::greater<>> by_error;
  for (size_t head = 0; head < heads; ++head) {
    double squares = 0;
    for (size_t i = head * width; i < (head + 1) * width; ++i) {
      const double error = (suspect.actual[row][i] - suspect.exact[row][i]) / suspect.noise[row][i];
      squares += suspect.noise[row][i] == not_judged || std::isnan(error) ? 0 : error * error;
    }
    if (squares > 0) by_error.emplace(squares, head);
  }
  std::vector<size_t> chosen;
  for (const auto& [squares, head] : by_error) {
    if (chosen.size() * width < enough_values) chosen.push_back(head);
  }
  return chosen;
}

}  // namespace

const Matrix& AttentionInputs::of(const reference::Node& attention, size_t input) {
  const size_t node = attention.inputs[input];
  if (!read_.contains(node)) {
    const RowRange rows = suspect_.actual.rows;
    read_[node] =
        suspect_.read(node, input == 0 ? rows : RowRange{0, suspect_.timeline.steps_of(rows).end});
  }
  return read_[node];
}

KeySums::KeySums(const Suspect& suspect, AttentionInputs& inputs, const KeySource& source,
                 size_t row)
    : slots_(suspect.node, suspect.timeline, source, row),
      value_dim_(reference::attention_shape(suspect.node.op)->value_dim()) {
  const reference::AttentionShape& shape = *reference::attention_shape(suspect.node.op);
  const std::vector<size_t> heads = wrong_heads(suspect, row, shape.heads);
  const reference::Node& layer = source.layer != nullptr ? *source.layer : suspect.node;
  const bool is_zeroed = source.kind == KeySource::Kind::Zeroed;
  const Matrix& keys = inputs.of(suspect.node, 1);
  const Matrix& values = inputs.of(suspect.node, 2);
  const Matrix& other_keys = inputs.of(layer, 1);
  const Matrix& other_values = inputs.of(layer, 2);
  meant_.resize(heads.size() * (value_dim_ + 1));
  changes_ = Matrix({0, slots_.size() + 1}, meant_.size());
  for (size_t place = 0; place < heads.size(); ++place) {
    const size_t head = heads[place];
    const auto query = shape.head_of(inputs.of(suspect.node, 0)[row], head);
    const auto score_of = [&](std::span<const double> key) {
      return reference::soft_cap(shape.scale * reference::dot(query, shape.kv_head_of(key, head)),
                                 shape.cap);
    };
    std::vector<double> scores(slots_.size(), -HUGE_VAL);
    for (size_t slot = 0; slot < scores.size(); ++slot) {
      if (const auto key = slots_.meant(slot)) scores[slot] = score_of(keys[*key]);
    }
    const double highest = std::ranges::max(scores);
    const auto add = [&](std::span<double> sums, double weight, std::span<const double> value) {
      double* own = &sums[place * (value_dim_ + 1)];
      for (size_t i = 0; i < value.size(); ++i) own[i] += weight * value[i];
      own[value_dim_] += weight;
    };
    add(meant_, std::exp(shape.sink_of(head) - highest), {});
    for (size_t slot = 0; slot < scores.size(); ++slot) {
      const auto meant = slots_.meant(slot);
      const auto value =
          meant ? shape.value_head_of(values[*meant], head) : std::span<const double>();
      const double weight = std::exp(scores[slot] - highest);
      add(meant_, weight, value);
      if (!slots_.keeps_meant()) add(changes_[slot + 1], -weight, value);
      const auto other = slots_.other(slot);
      if (!other) continue;
      const double score = !source.keys ? scores[slot]
                           : is_zeroed  ? 0
                                        : score_of(other_keys[*other]);
      add(changes_[slot + 1], std::exp(score - highest),
          !source.values
              ? value
              : shape.value_head_of(other_values[*other], head).first(is_zeroed ? 0 : value_dim_));
    }
    for (size_t i = head * value_dim_; i < (head + 1) * value_dim_; ++i) {
      actual_.push_back(suspect.actual[row][i]);
      per_noise_.push_back(suspect.noise[row][i] == not_judged ? 0 : 1 / suspect.noise[row][i]);
    }
  }
  for (size_t i = changes_.cols; i < changes_.values.size(); ++i)
    changes_.values[i] += changes_.values[i - changes_.cols];
}

double KeySums::misfit(RowRange range) const {
  const double* before = changes_.values.data() + range.begin * changes_.cols;
  const double* after = changes_.values.data() + range.end * changes_.cols;
  double misfit = 0;
  for (size_t at = 0, value = 0; at < meant_.size(); at += value_dim_ + 1, value += value_dim_) {
    const size_t last = at + value_dim_;
    const double total = meant_[last] + after[last] - before[last];
    constexpr double least_total = 1e-12;  // below which no key is left
    const double share = total > least_total ? 1 / total : 0;
#pragma omp simd reduction(+ : misfit)
    for (size_t i = 0; i < value_dim_; ++i) {
      const double y = (meant_[at + i] + after[at + i] - before[at + i]) * share;
      const double gap = (y - actual_[value + i]) * per_noise_[value + i];
      misfit += gap * gap;
    }
  }
  return misfit;
}

}  // namespace lockstep::generators
