#include "harness/trace/dump_writer.hpp"

#include "base/files.hpp"
#include "base/json_file.hpp"
#include "base/progress.hpp"
#include "harness/trace/layout.hpp"
#include "harness/trace/npy_writer.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

void write_integers(const fs::path& folder, const std::string& name,
                    const std::vector<int32_t>& values, size_t cols = 1) {
  if (values.empty()) return;
  const auto shape =
      cols == 1 ? std::vector{values.size()} : std::vector{values.size() / cols, cols};
  NpyWriter<int32_t>(folder / (name + ".npy"), shape).append(values).finish();
}

void write_rows_and_events(const Trace& trace, RowRange step, const fs::path& folder) {
  const Timeline& timeline = trace.timeline;
  for (const auto& [name, member] : layout::row_columns) {
    std::vector<int32_t> values;
    for (size_t row = step.begin; row < step.end; ++row) values.push_back(timeline[row].*member);
    if (member != &RowInfo::step) write_integers(folder, name, values);
  }
  const auto is_due = [&](int32_t event) {
    return event <= timeline[step.begin].step &&
           (step.begin == 0 || event > timeline[step.begin - 1].step);
  };
  std::vector<int32_t> rewinds;
  for (const Rewind& rewind : timeline.rewinds()) {
    if (is_due(rewind.step)) rewinds.insert(rewinds.end(), {rewind.sequence, rewind.kept});
  }
  write_integers(folder, "rewind", rewinds, 2);
  std::vector<int32_t> forks;
  for (const Fork& fork : timeline.forks()) {
    if (is_due(fork.step)) forks.insert(forks.end(), {fork.sequence, fork.source, fork.kept});
  }
  write_integers(folder, "fork", forks, 3);
  std::vector<int32_t> aged;
  for (const Quantization& event : timeline.quantizations()) {
    if (is_due(event.step)) aged.insert(aged.end(), {event.sequence, event.begin, event.end});
  }
  write_integers(folder, "quantize", aged, 3);
}

void write_choices(const Trace& trace, RowRange step, const fs::path& folder) {
  std::vector<int32_t> sampled;
  std::vector<double> scores;
  size_t scored = 0;
  for (const Sample& sample : trace.samples) {
    if (sample.row < step.begin || sample.row >= step.end) continue;
    sampled.push_back(sample.token);
    if (!sample.scores) continue;
    std::ranges::copy(sample.scores(), std::back_inserter(scores));
    ++scored;
  }
  write_integers(folder, "sampled", sampled);
  if (scored == 0) return;
  NpyWriter<float> file(folder / fmt::format("{}.npy", layout::scores_file),
                        {scored, scores.size() / scored});
  file.append(scores).finish();
}

template <typename Stored>
void write_site(const Trace& trace, Site site, RowRange step, const fs::path& folder) {
  const RowShape shape = trace.sites.at(site).shape;
  const RowSet rows = trace.rows_of(site).intersect(RowSet(step));
  if (rows.empty()) return;
  const std::string name = replace_all(site.path(), "/", ".");
  std::vector extents{rows.size(), shape.width};
  if (shape.heads > 0) extents.insert(extents.begin() + 1, shape.heads);
  NpyWriter<Stored> file(folder / (name + ".npy"), extents);
  std::vector<int32_t> listed;
  for (const RowRange part : rows.parts(shape.cols())) {
    file.append(trace.read(site, part).values);
    for (size_t row = part.begin; row < part.end; ++row)
      listed.push_back(static_cast<int32_t>(row - step.begin));
  }
  file.finish();
  if (rows.size() < step.size()) write_integers(folder, name + ".rows", listed);
}

}  // namespace

void save_dump_folder(const Trace& trace, const fs::path& folder, bool float64) {
  const PendingOutput output = PendingOutput::new_folder(folder);
  Json meta = {{layout::version_attribute, trace_format_version}};
  for (const auto& [name, member] : trace_attributes) {
    if (!(trace.info.*member).empty() && member != &TraceInfo::drift_classes)
      meta[name] = trace.info.*member;
  }
  write_file(output.path() / "meta.json",
             meta.dump(1, ' ', false, Json::error_handler_t::replace) + "\n");
  for (RowRange step; step.end < trace.timeline.size();) {
    throw_if_interrupted();
    step = trace.timeline.step_of(step.end);
    const fs::path own = output.path() / fmt::format("step{}", trace.timeline[step.begin].step);
    fs::create_directory(own);
    write_rows_and_events(trace, step, own);
    write_choices(trace, step, own);
    for (const auto& [site, stored] : trace.sites)
      (float64 ? write_site<double> : write_site<float>)(trace, site, step, own);
  }
  output.commit();
}

}  // namespace lockstep
