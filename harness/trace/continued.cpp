#include "harness/trace/continued.hpp"

#include <set>

#include "base/json_file.hpp"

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
    renumber_steps();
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
  // In the attributes that name steps. Those of the second trace follow the first one's.
  void renumber_steps() {
    std::set<int32_t> embedded;
    std::set<int32_t> unrecorded;
    Json generations = Json::array();
    int32_t first_step = 0;
    for (const Trace* part : {first_.get(), second_.get()}) {
      for (const RowRange row : part->embedded_rows().parts(1, 1))
        embedded.insert(first_step + part->timeline[row.begin].step);
      for (const RowRange row : part->unrecorded_rows().parts(1, 1))
        unrecorded.insert(first_step + part->timeline[row.begin].step);
      const std::string& own = part->info.generations;
      for (Json& one :
           field<std::vector<Json>>(parse_as_field("all", own.empty() ? "[]" : own), "all")) {
        auto rows = field<std::vector<std::pair<int32_t, int32_t>>>(one, "rows");
        std::erase_if(rows, [&](const auto& row) {
          return !std::ranges::binary_search(part->timeline.rows(), row.first, {}, &RowInfo::step);
        });
        for (auto& [step, place] : rows) step += first_step;
        one["rows"] = rows;
        generations.push_back(one);
      }
      first_step = part->timeline.rows().back().step + 1;
    }
    info.embedded_steps = embedded.empty() ? "" : Json(embedded).dump();
    info.unrecorded_steps = unrecorded.empty() ? "" : Json(unrecorded).dump();
    info.generations = generations.empty() ? "" : generations.dump();
  }

  void add(const Trace& part) {
    const size_t first_row = timeline.size();
    timeline.append_run(part.timeline);
    for (const auto& [row, token, scores] : part.samples)
      samples.push_back({first_row + row, token, scores});
    add_storage_of(part, std::filesystem::path(part.name).filename());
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
