#include "harness/replay/pooling.hpp"

#include <fmt/format.h>

#include <numeric>

namespace lockstep {
namespace {

bool change_rope_base(reference::Op& op, double factor) {
  reference::Rope* rope = reference::rope_of(op);
  if (rope == nullptr) return false;
  std::vector<double>& frequencies = rope->frequencies;
  for (size_t pair = 0; pair < frequencies.size(); ++pair)
    frequencies[pair] *=
        std::pow(factor, -static_cast<double>(pair) / static_cast<double>(frequencies.size()));
  return true;
}

bool change_score_scale(reference::Op& op, double factor) {
  reference::AttentionShape* shape = reference::attention_shape(op);
  if (shape != nullptr) shape->scale *= factor;
  return shape != nullptr;
}

// How a site's errors line up with one fault's slope, a row at a time.
class Leaning {
 public:
  void add(std::span<const double> errors, std::span<const double> slope) {
    const double along = reference::dot(errors, slope);
    const double power = reference::dot(slope, slope);
    const double cosine = along / std::sqrt(power * reference::dot(errors, errors));
    if (!std::isfinite(cosine)) return;  // as in the first row, which no such fault moves
    along_ += along;
    power_ += power;
    cosines_.push_back(cosine);
  }

  double fitted_size() const { return along_ / power_; }

  // The mean cosine over its limit. Rows share the rounding of the keys that they read, so even a
  // correct engine's errors lean a little.
  double ratio() const {
    constexpr double usual_leaning = 0.25;
    constexpr double least_scatter = 0.2;  // a few rows may agree by chance
    const auto rows = static_cast<double>(cosines_.size());
    if (rows < 2) return 0;
    const double mean = std::reduce(cosines_.begin(), cosines_.end()) / rows;
    const double variance = (reference::dot(cosines_, cosines_) - rows * mean * mean) / (rows - 1);
    const double scatter = std::max(std::sqrt(std::max(variance, 0.0)), least_scatter);
    return std::abs(mean) / (usual_leaning + noise_limit * scatter / std::sqrt(rows));
  }

 private:
  double along_ = 0;
  double power_ = 0;
  std::vector<double> cosines_;
};

}  // namespace

double limit_of_values(const ReplayPlan& plan, size_t index) {
  if (!plan.crosses_layers(index)) return noise_limit;
  // The noisiest rows' errors are normal with the largest RMS that a row may have.
  constexpr double runs_per_false_alarm = 1000;
  const auto values =
      static_cast<double>(plan.timeline_of(index).size() * plan.shape_of(index).cols());
  return row_rms_limit * std::sqrt(2 * std::log(runs_per_false_alarm * values));
}

double limit_of_rms(const ReplayPlan& plan, size_t index) {
  constexpr double of_many_rows = 1.1;
  const auto rows = static_cast<double>(plan.rows_to_judge(index).size());
  if (const reference::Node& node = plan.graph[index];
      reference::formula_of(node.op) != nullptr && node.type.dtype != reference::Dtype::Integer)
    return row_rms_limit +
           noise_limit / std::sqrt(rows * static_cast<double>(plan.shape_of(index).cols()));
  return plan.crosses_layers(index) ? of_many_rows * (1 + row_rms_limit / std::sqrt(rows))
                                    : HUGE_VAL;
}

std::vector<double> in_units_of_noise(const reference::Node& node, std::span<const double> slope,
                                      std::span<const double> noise) {
  const double shift =
      may_shift(node) ? std::reduce(slope.begin(), slope.end()) / static_cast<double>(slope.size())
                      : 0;
  std::vector<double> scaled(slope.size());
  for (size_t i = 0; i < scaled.size(); ++i) {
    const double value = (slope[i] - shift) / noise[i];
    scaled[i] = noise[i] > 0 && std::isfinite(value) ? value : 0;
  }
  return scaled;
}

Responses likely_faults(const ReplayPlan& plan, const Recomputer& recomputer, RowRange nodes) {
  constexpr size_t most_rows = 128;
  Responses::Windows windows;
  for (size_t index = nodes.begin; index < nodes.end; ++index) {
    if (!plan.crosses_layers(index)) continue;
    size_t& end = windows[plan.graph[index].stream].end;
    size_t left = most_rows;
    const RowSet rows = plan.rows_to_judge(index);
    for (const RowRange run : rows.runs()) {
      const size_t taken = std::min(left, run.size());
      if (taken > 0) end = std::max(end, run.begin + taken);
      left -= taken;
    }
  }
  std::vector<Nudge> faults = {{"RoPE's base", {}, change_rope_base},
                               {"the scale of attention's scores", {}, change_score_scale}};
  if (const auto& inputs = plan.graph.back().inputs; !inputs.empty())
    faults.push_back({"the scale of the logits", inputs.front()});
  return {plan, recomputer, windows, faults};
}

void judge_pooled(const ReplayPlan& plan, size_t index, const Responses& faults,
                  const SiteErrors& errors, SiteJudgement& judgement) {
  if (std::isinf(limit_of_rms(plan, index)) || judgement.finding || !judgement.largest_rms) return;
  double ratio = judgement.mean_rms / limit_of_rms(plan, index);
  // A correct engine may round any constant, and the frequencies that follow from it.
  const double least_size = std::max(4 * storage_roundoff(plan.options.numerics), 1e-3);
  const reference::Node& node = plan.graph[index];
  const RowSet rows = judgement.rows.intersect(RowSet(faults.window_of(index)));
  std::string remark;
  double strongest = 1;
  const auto project = [&](const Nudge& fault, const Matrix& slope) {
    Leaning leaning;
    for (const auto& [row, own] : errors) {
      if (row >= slope.rows.begin && row < slope.rows.end) {
        leaning.add(in_units_of_noise(node, own.errors, own.noise),
                    in_units_of_noise(node, slope[row], own.noise));
      }
    }
    if (leaning.ratio() <= strongest || std::abs(leaning.fitted_size()) < least_size) return;
    strongest = leaning.ratio();
    ratio = std::max(ratio, strongest);
    remark =
        fmt::format("the errors at {} lean as they would if {} were about {:.2g} times the model's",
                    node.site.path(), fault.what, std::exp(leaning.fitted_size()));
  };
  if (!rows.empty()) faults.for_each_slope(index, rows.hull(), project);
  if (ratio <= 1) return;
  judgement.finding = std::exchange(judgement.largest_rms, std::nullopt);
  judgement.finding->ratio = judgement.result.ratio = ratio;
  judgement.finding->wrong_rows = judgement.rows.size();
  judgement.result.status = reports::SiteStatus::Diverges;
  judgement.remark = remark;
}

}  // namespace lockstep
