#include "harness/trace/writer.hpp"

#include "base/checksum.hpp"
#include "base/error.hpp"
#include "base/files.hpp"
#include "harness/trace/hdf5.hpp"
#include "harness/trace/layout.hpp"

namespace lockstep {
// A dataset that is filled from its first row to its last.
class DatasetStream {
 public:
  DatasetStream(hid_t file, const std::string& path, hid_t type, const std::vector<hsize_t>& shape,
                bool compressed = false, bool stays_open = true)
      : file_(file),
        path_(path),
        dataset_(std::in_place, file, path, type, shape, compressed),
        type_(type),
        stays_open_(stays_open) {}

  void append(std::span<const std::byte> bytes, size_t rows) {
    opened().write({written_, written_ + rows}, type_, bytes.data());
    checksum_.add(bytes);
    written_ += rows;
    if (!stays_open_) close();
  }

  void finish() {
    if (written_ != opened().rows())
      throw Error("a site has {} of its {} rows", written_, opened().rows());
    hdf5::write_text(opened().handle(), layout::checksum_attribute, checksum_.hex());
    close();
  }

 private:
  hdf5::Dataset& opened() { return dataset_ ? *dataset_ : dataset_.emplace(file_, path_); }
  void close() {
    dataset_->close();
    dataset_.reset();
  }

  hid_t file_;
  std::string path_;
  std::optional<hdf5::Dataset> dataset_;
  hid_t type_;
  bool stays_open_;
  Checksum checksum_;
  size_t written_ = 0;
};

namespace {

template <typename Stored, typename Value>
void append_as(DatasetStream& stream, RowShape shape, std::span<const Value> values, size_t rows) {
  const size_t heads = rows * std::max<size_t>(shape.heads, 1);
  const size_t given = values.size() / heads;
  if (std::is_same_v<Stored, Value> && given == shape.width) {
    return stream.append(std::as_bytes(values), rows);
  }
  std::vector<Stored> stored(heads * shape.width);
  for (size_t head = 0; head < heads; ++head) {
    std::copy_n(&values[head * given], given, &stored[head * shape.width]);
  }
  stream.append(std::as_bytes(std::span(stored)), rows);
}

void write_integers(hid_t file, const char* path, const std::vector<int32_t>& values,
                    const std::vector<hsize_t>& shape) {
  DatasetStream stream(file, path, H5T_STD_I32LE, shape);
  stream.append(std::as_bytes(std::span(values)), shape[0]);
  stream.finish();
}

void write_timeline(hid_t file, const Timeline& timeline) {
  for (const layout::RowColumn& column : layout::row_columns) {
    std::vector<int32_t> values;
    for (const RowInfo& row : timeline.rows()) values.push_back(row.*column.member);
    write_integers(file, column.name, values, {values.size()});
  }
  std::vector<int32_t> rewinds;
  for (const Rewind& rewind : timeline.rewinds()) {
    rewinds.insert(rewinds.end(), {rewind.step, rewind.sequence, rewind.kept});
  }
  if (!rewinds.empty()) write_integers(file, layout::rewinds, rewinds, {rewinds.size() / 3, 3});
  std::vector<int32_t> forks;
  for (const Fork& fork : timeline.forks())
    forks.insert(forks.end(), {fork.step, fork.sequence, fork.source, fork.kept});
  if (!forks.empty()) write_integers(file, layout::forks, forks, {forks.size() / 4, 4});
  std::vector<int32_t> events;
  for (const Quantization& event : timeline.quantizations())
    events.insert(events.end(), {event.step, event.sequence, event.begin, event.end});
  if (!events.empty()) write_integers(file, layout::quantizations, events, {events.size() / 4, 4});
}

void write_samples(hid_t file, std::span<const Sample> samples) {
  std::vector<int32_t> pairs;
  std::vector<int32_t> scored;
  for (const Sample& sample : samples) {
    if (sample.scores) scored.push_back(static_cast<int32_t>(pairs.size() / 2));
    pairs.insert(pairs.end(), {static_cast<int32_t>(sample.row), sample.token});
  }
  if (!pairs.empty()) write_integers(file, layout::samples, pairs, {samples.size(), 2});
  if (scored.empty()) return;
  write_integers(file, layout::scored_samples, scored, {scored.size()});
  const size_t cols = samples[static_cast<size_t>(scored.front())].scores().size();
  DatasetStream stream(file, layout::scores, H5T_IEEE_F32LE, {scored.size(), cols});
  for (const int32_t index : scored) {
    const std::vector<double> scores = samples[static_cast<size_t>(index)].scores();
    if (scores.size() != cols) throw Error("the sampler's scores differ in width");
    append_as<float, double>(stream, {0, cols}, scores, 1);
  }
  stream.finish();
}

}  // namespace

struct TraceWriter::State {
  State(const std::filesystem::path& target, size_t row_count, TraceFormat of_values)
      : subject(fmt::format("cannot write '{}'", target.string())),
        output(target),
        file(concerning(subject, [&] { return hdf5::create_file(output.path()); })),
        rows(row_count),
        format(of_values) {}

  template <typename Value>
  void append(Site site, RowShape shape, std::span<const Value> values, size_t count) {
    concerning(subject, [&] {
      std::vector<hsize_t> extents{partial.contains(site) ? partial.at(site) : rows, shape.width};
      if (shape.heads > 0) extents.insert(extents.begin() + 1, shape.heads);
      const hid_t type = format.float64 ? H5T_IEEE_F64LE : H5T_IEEE_F32LE;
      constexpr size_t most_open = 2048;  // each holds some 12 kB of the library's memory
      DatasetStream& stream = streams
                                  .try_emplace(site, file, site.path(), type, extents,
                                               format.compressed, streams.size() < most_open)
                                  .first->second;
      (format.float64 ? append_as<double, Value> : append_as<float, Value>)(stream, shape, values,
                                                                            count);
    });
  }

  std::string subject;
  PendingOutput output;
  hdf5::Handle file;
  size_t rows;
  TraceFormat format;
  std::map<Site, size_t> partial;  // how many rows
  std::map<Site, DatasetStream> streams;
};

TraceWriter::TraceWriter(const std::filesystem::path& target, size_t rows, TraceFormat format)
    : state_(std::make_unique<State>(target, rows, format)) {}

TraceWriter::~TraceWriter() = default;

void TraceWriter::limit_rows(Site site, const RowSet& rows) {
  if (rows.size() == state_->rows) return;
  std::vector<int32_t> listed;
  for (const RowRange run : rows.runs()) {
    for (size_t row = run.begin; row < run.end; ++row) listed.push_back(static_cast<int32_t>(row));
  }
  const std::string path = std::string(layout::row_lists).append(site.path());
  concerning(state_->subject,
             [&] { write_integers(state_->file, path.c_str(), listed, {listed.size()}); });
  state_->partial[site] = listed.size();
}

void TraceWriter::append(Site site, RowShape shape, std::span<const float> values, size_t rows) {
  state_->append(site, shape, values, rows);
}

void TraceWriter::append(Site site, RowShape shape, std::span<const double> values, size_t rows) {
  state_->append(site, shape, values, rows);
}

void TraceWriter::add_drift_limits(Site site, const Matrix& limits) {
  concerning(state_->subject, [&] {
    DatasetStream stream(state_->file, std::string(layout::drift_limits).append(site.path()),
                         H5T_IEEE_F32LE, {limits.rows.size(), limits.cols},
                         state_->format.compressed);
    append_as<float, double>(stream, {0, limits.cols}, limits.values, limits.rows.size());
    stream.finish();
  });
}

void TraceWriter::finish(const TraceInfo& info, const Timeline& timeline,
                         std::span<const Sample> samples) {
  concerning(state_->subject, [&] {
    for (auto& [site, stream] : state_->streams) stream.finish();
    write_timeline(state_->file, timeline);
    write_samples(state_->file, samples);
    for (const TraceAttribute& attribute : trace_attributes) {
      const std::string& text = info.*attribute.member;
      if (!text.empty()) hdf5::write_text(state_->file, attribute.name, text);
    }
    hdf5::write_integer(state_->file, layout::version_attribute, trace_format_version);
    state_->file.close();
  });
  state_->output.commit();
}

void save_trace(const Trace& trace, const TraceInfo& info, const std::filesystem::path& target,
                TraceFormat format, const std::function<RowSet(Site)>& kept) {
  TraceWriter writer(target, trace.timeline.size(), format);
  for (const auto& [site, limits] : trace.drift) writer.add_drift_limits(site, limits);
  for (const auto& [site, stored] : trace.sites) {
    const RowSet rows = kept ? stored.rows.intersect(kept(site)) : stored.rows;
    writer.limit_rows(site, rows);
    for (const RowRange part : rows.parts(stored.shape.cols())) {
      const Matrix values = trace.read(site, part);
      writer.append(site, stored.shape, std::span(values.values), part.size());
    }
  }
  writer.finish(info, trace.timeline, trace.samples);
}

}  // namespace lockstep
