#include "harness/trace/sampled.hpp"

#include <bit>

#include "base/random.hpp"

namespace lockstep {
namespace {

class WithRepeats final : public Trace {
 public:
  WithRepeats(const Trace& trace, const RowSet& rows) : trace_(trace) {
    name = trace.name;
    info = trace.info;
    timeline = trace.timeline;
    sites = trace.sites;
    for (const RowRange run : rows.runs()) {
      for (size_t row = run.begin; row < run.end; ++row) {
        for (auto& [site, stored] : sites) {
          if (trace.sites.at(site).rows.contains(row)) stored.rows.add(timeline.size());
        }
        timeline.repeat(row);
      }
    }
  }

  Matrix read(Site site, RowRange rows) const override {
    Matrix values({rows.begin, rows.begin}, sites.at(site).shape.cols());
    for (size_t row = rows.begin; row < rows.end;) {
      RowRange run{timeline.original(row), timeline.original(row)};
      for (; row < rows.end && timeline.original(row) == run.end; ++row) ++run.end;
      Matrix part = trace_.read(site, run);
      if (values.values.empty()) {
        values.values = std::move(part.values);
      } else {
        values.append(part);
      }
    }
    values.rows = rows;
    return values;
  }

 private:
  const Trace& trace_;
};

}  // namespace

RowSet RowSample::rows_of(const Timeline& timeline) const {
  std::vector<size_t> others;
  std::vector<bool> is_taken(timeline.size(), true);
  std::vector<bool> goes_on_in_step(timeline.size());
  const auto before_in_step = [&](size_t row) {
    const auto before = timeline.previous(row);
    return before && timeline[*before].step == timeline[row].step ? before : std::nullopt;
  };
  for (size_t row = 0; row < timeline.size(); ++row) {
    if (const auto before = before_in_step(row)) goes_on_in_step[*before] = true;
  }
  for (size_t row = 0; row < timeline.size(); ++row) {
    const size_t depth = timeline.depth(row);
    if (!before_in_step(row) || !goes_on_in_step[row] || std::has_single_bit(depth) ||
        std::has_single_bit(depth + 1))
      continue;
    is_taken[row] = false;
    others.push_back(row);
  }
  Random random({seed});
  for (size_t drawn = 0; drawn < count && !others.empty(); ++drawn) {
    std::swap(others[random.bits() % others.size()], others.back());
    is_taken[others.back()] = true;
    others.pop_back();
  }
  RowSet rows;
  for (size_t row = 0; row < timeline.size(); ++row) {
    if (is_taken[row]) rows.add(row);
  }
  return rows;
}

std::unique_ptr<Trace> with_rows_repeated(const Trace& trace, const RowSet& rows) {
  return std::make_unique<WithRepeats>(trace, rows);
}

}  // namespace lockstep
