#include "harness/trace/continued.hpp"

#include "engine/model/error.hpp"

namespace lockstep {
namespace {

class Continued final : public Trace {
 public:
  Continued(std::unique_ptr<Trace> first, std::unique_ptr<Trace> second)
      : first_(std::move(first)), second_(std::move(second)) {
    name = fmt::format("{} and then {}", first_->name, second_->name);
    for (const auto& [attribute, member] : trace_attributes) {
      const std::string& mine = first_->info.*member;
      const std::string& theirs = second_->info.*member;
      const bool must_agree = member == &TraceInfo::weights_id || member == &TraceInfo::qk_order ||
                              member == &TraceInfo::precision || member == &TraceInfo::kv ||
                              member == &TraceInfo::shares || member == &TraceInfo::sampling;
      if (must_agree && !mine.empty() && !theirs.empty() && mine != theirs)
        throw Error("traces '{}' and '{}' differ in '{}'", first_->name, second_->name, attribute);
      info.*member = theirs.empty() ? mine : theirs;
    }
    add(*first_);
    add(*second_);
  }

  Matrix read(Site site, RowRange rows) const override {
    const size_t border = first_->timeline.size();
    Matrix values({rows.begin, rows.begin}, 0);
    if (rows.begin < border) values = first_->read(site, {rows.begin, std::min(rows.end, border)});
    if (rows.end > border)
      values.append(
          second_->read(site, {std::max(rows.begin, border) - border, rows.end - border}));
    values.rows = rows;
    return values;
  }

 private:
  void add(const Trace& part) {
    const size_t first_row = timeline.size();
    timeline.append_run(part.timeline);
    for (const auto& [row, token] : part.samples) samples.push_back({first_row + row, token});
    for (const auto& [site, stored] : part.sites) {
      if (site.layout() == SiteLayout::Keys) continue;
      StoredSite& whole = sites.try_emplace(site, StoredSite{stored.shape, {}}).first->second;
      if (whole.shape.cols() != stored.shape.cols())
        throw Error("'{}' has another width in trace '{}'", site.path(), part.name);
      for (const RowRange run : stored.rows.runs()) {
        for (size_t row = run.begin; row < run.end; ++row) whole.rows.add(first_row + row);
      }
    }
  }

  std::unique_ptr<Trace> first_;
  std::unique_ptr<Trace> second_;
};

}  // namespace

std::unique_ptr<Trace> one_after_the_other(std::unique_ptr<Trace> first,
                                           std::unique_ptr<Trace> second) {
  return std::make_unique<Continued>(std::move(first), std::move(second));
}

}  // namespace lockstep
