#include <mutex>
#include <set>

#include "base/checksum.hpp"
#include "base/dense_math.hpp"
#include "base/error.hpp"
#include "base/files.hpp"
#include "base/mapped_file.hpp"
#include "base/text.hpp"
#include "harness/trace/hdf5.hpp"
#include "harness/trace/layout.hpp"
#include "harness/trace/trace.hpp"

namespace lockstep {
namespace {

constexpr size_t largest_extent = size_t{1} << 24;
constexpr size_t widest_row = size_t{1} << 27;

std::mutex library_in_use;  // not every build of HDF5 is safe for threads

[[gnu::flatten]] LOCKSTEP_FOR_EACH_CPU void append_widened(std::span<const float> part,
                                                           std::vector<double>& values) {
  values.insert(values.end(), part.begin(), part.end());
}

class Hdf5Trace final : public Trace {
 public:
  explicit Hdf5Trace(const std::filesystem::path& path)
      : file_(hdf5::open_file(path)), bytes_(path), mapping_(path) {
    name = path.string();
    read_attributes();
    for (std::string& dataset : hdf5::list_datasets(file_)) unread_.insert(std::move(dataset));
    read_timeline();
    read_samples();
    KnownSites declared;
    declared.add_declared(info.sites);
    for (const std::string& dataset : std::set(unread_)) {
      if (!dataset.starts_with(layout::row_lists) && !dataset.starts_with(layout::drift_limits))
        add_site(declared.parse(dataset), dataset);
    }
    if (!info.drift_classes.empty()) read_drift();
    if (!unread_.empty()) throw Error("'{}' belongs to a site that is absent", *unread_.begin());
    if (unchecked_datasets > 0) parts = {{"", path}};
  }

  Matrix read(Site site, RowRange rows) const override {
    return concerning(fmt::format("trace '{}'", name), [&] {
      const StoredSite& stored = sites.at(site);
      const size_t first = stored.rows.count_before(rows.begin);
      const size_t cols = stored.shape.cols();
      Storage& storage = storage_.at(site);
      if (storage.offset) {
        Matrix values({}, cols);
        values.rows = rows;
        values.values.reserve(rows.size() * cols);
        const auto keep = [&](std::span<const float> part) { append_widened(part, values.values); };
        // Most sites are wanted whole, and so need be read only once.
        const bool is_whole = rows.size() == stored.rows.size();
        const bool was_read = verify_floats(site, storage, [&](std::span<const float> part) {
          if (is_whole) keep(part);
        });
        if (!was_read || !is_whole)
          read_floats(*storage.offset + first * cols * sizeof(float), rows.size() * cols, keep);
        return values;
      }
      const std::lock_guard lock(library_in_use);
      hdf5::keep_errors_quiet();
      Matrix values(rows, cols);
      const hdf5::Dataset dataset(file_, site.path());
      if (!storage.is_verified) verify(dataset, site.path());
      storage.is_verified = true;
      dataset.read({first, first + rows.size()}, H5T_NATIVE_DOUBLE, values.values.data());
      return values;
    });
  }

 private:
  struct Storage {
    // Plain floats are read past the library, which is slow to convert and takes one thread.
    std::optional<size_t> offset;
    std::optional<std::string> checksum;
    std::mutex verifying;
    bool is_verified = false;
  };

  template <typename Take>
  void read_floats(size_t offset, size_t count, const Take& take) const {
    constexpr size_t most = size_t{1} << 15;
    const auto buffer = std::make_unique_for_overwrite<float[]>(std::min(count, most));
    for (size_t done = 0; done < count; done += most) {
      const std::span part(buffer.get(), std::min(most, count - done));
      bytes_.read(offset + done * sizeof(float), std::as_writable_bytes(part));
      take(part);
    }
  }

  // Returns whether it had to read the site, which `take` is then given too.
  template <typename Take>
  bool verify_floats(Site site, Storage& storage, const Take& take) const {
    const std::lock_guard lock(storage.verifying);
    if (storage.is_verified || !storage.checksum) return false;
    Checksum checksum;
    read_floats(*storage.offset, sites.at(site).rows.size() * sites.at(site).shape.cols(),
                [&](std::span<const float> part) {
                  checksum.add(std::as_bytes(part));
                  take(part);
                });
    require_match(checksum, *storage.checksum, site.path());
    storage.is_verified = true;
    return true;
  }

  static void require_match(const Checksum& checksum, const std::string& stored,
                            const std::string& path) {
    if (checksum.hex() != stored) throw Error("'{}' is damaged: its checksum does not match", path);
  }

  void read_attributes() {
    const auto version = hdf5::read_integer(file_, layout::version_attribute);
    if (!version) throw Error("not a Lockstep trace: it has no format_version");
    require_format_version(*version);
    for (const TraceAttribute& attribute : trace_attributes) {
      info.*attribute.member = hdf5::read_text(file_, attribute.name, mapping_).value_or("");
    }
  }

  hdf5::Dataset take(const std::string& path, H5T_class_t kind) {
    if (unread_.erase(path) == 0) throw Error("'{}' is missing", path);
    hdf5::Dataset dataset(file_, path);
    if (H5Tget_class(dataset.type()) != kind) {
      throw Error("'{}' must hold {}", path,
                  kind == H5T_FLOAT ? "floating-point values" : "integers");
    }
    const auto& shape = dataset.shape();
    if (shape.size() > 3 || std::ranges::max(shape) > largest_extent || dataset.cols() == 0 ||
        dataset.cols() > widest_row) {
      throw Error("'{}' has the impossible shape [{}]", path, fmt::join(shape, ", "));
    }
    if (!dataset.fits_in(mapping_.bytes().size()))
      throw Error("'{}' is damaged: its values lie outside the file", path);
    parts.push_back({path, {}, checksum_of(dataset).value_or("")});
    if (parts.back().checksum.empty()) ++unchecked_datasets;
    return dataset;
  }

  std::optional<std::string> checksum_of(const hdf5::Dataset& dataset) const {
    return hdf5::read_text(dataset.handle(), layout::checksum_attribute, mapping_);
  }

  void verify(const hdf5::Dataset& dataset, const std::string& path) const {
    const auto stored = checksum_of(dataset);
    if (!stored) return;
    const hdf5::Handle type = dataset.type();
    Checksum checksum;
    std::vector<std::byte> bytes;
    for (const RowRange part : RowSet({0, dataset.rows()}).parts(dataset.cols())) {
      bytes.resize(part.size() * dataset.cols() * H5Tget_size(type));
      dataset.read(part, type, bytes.data());
      checksum.add(bytes);
    }
    require_match(checksum, *stored, path);
  }

  std::vector<int32_t> read_integers(const std::string& path, size_t cols = 1) {
    const hdf5::Dataset dataset = take(path, H5T_INTEGER);
    if (dataset.cols() != cols) throw Error("'{}' must hold {} for each row", path, cols);
    verify(dataset, path);
    std::vector<int32_t> values(dataset.rows() * cols);
    if (!values.empty()) dataset.read({0, dataset.rows()}, H5T_NATIVE_INT32, values.data());
    return values;
  }

  std::vector<RowInfo> read_rows() {
    std::vector<RowInfo> rows;
    for (const layout::RowColumn& column : layout::row_columns) {
      const std::vector<int32_t> values = read_integers(column.name);
      if (values.empty()) throw Error("it holds no rows");
      if (rows.empty()) rows.resize(values.size());
      if (values.size() != rows.size()) {
        throw Error("'{}' has {} rows and 'tokens' has {}", column.name, values.size(),
                    rows.size());
      }
      for (size_t row = 0; row < rows.size(); ++row) rows[row].*column.member = values[row];
    }
    if (!std::ranges::is_sorted(rows, {}, &RowInfo::step)) throw Error("'steps' is not in order");
    return rows;
  }

  std::vector<int32_t> read_events(const char* path, size_t cols) {
    return unread_.contains(path) ? read_integers(path, cols) : std::vector<int32_t>();
  }

  void read_samples() {
    const std::vector<int32_t> pairs = read_events(layout::samples, 2);
    for (size_t i = 0; i < pairs.size(); i += 2) {
      const auto row = static_cast<size_t>(pairs[i]);
      if (row >= timeline.size())
        throw Error("'{}' names row {}, which is not there", layout::samples, pairs[i]);
      samples.push_back({row, pairs[i + 1]});
    }
    if (unread_.contains(layout::scores)) read_scores();
  }

  void read_scores() {
    const std::vector<int32_t> scored = read_integers(layout::scored_samples);
    const hdf5::Dataset all = take(layout::scores, H5T_FLOAT);
    verify(all, layout::scores);
    for (size_t i = 0; i < scored.size(); ++i) {
      if (scored.size() != all.rows() || static_cast<size_t>(scored[i]) >= samples.size())
        throw Error("'{}' must name a sample for each row of scores", layout::scored_samples);
      samples[static_cast<size_t>(scored[i])].scores = [this, i, cols = all.cols()] {
        const std::lock_guard lock(library_in_use);
        std::vector<double> values(cols);
        hdf5::Dataset(file_, layout::scores).read({i, i + 1}, H5T_NATIVE_DOUBLE, values.data());
        return values;
      };
    }
  }

  void read_timeline() {
    const std::vector<RowInfo> rows = read_rows();
    const std::vector<int32_t> all_aged = read_events(layout::quantizations, 4);
    const std::vector<int32_t> all_rewinds = read_events(layout::rewinds, 3);
    const std::vector<int32_t> all_forks = read_events(layout::forks, 4);
    std::span aged(all_aged);
    std::span forks(all_forks);
    std::span rewinds(all_rewinds);
    for (const RowInfo& row : rows) {
      for (; !aged.empty() && aged[0] <= row.step; aged = aged.subspan(4))
        timeline.quantize({aged[0], aged[1], aged[2], aged[3]});
      std::vector<Fork> due;
      for (; !forks.empty() && forks[0] <= row.step; forks = forks.subspan(4))
        due.push_back({forks[0], forks[1], forks[2], forks[3]});
      timeline.fork(due);
      for (; !rewinds.empty() && rewinds[0] <= row.step; rewinds = rewinds.subspan(3))
        timeline.rewind({rewinds[0], rewinds[1], rewinds[2]});
      timeline.append(row);
    }
  }

  void read_drift() {
    for (const auto& [site, stored] : sites) {
      const std::string path = std::string(layout::drift_limits) + site.path();
      const hdf5::Dataset dataset = take(path, H5T_FLOAT);
      if (dataset.rows() != timeline.size() ||
          dataset.cols() != split(info.drift_classes, ",").size())
        throw Error("'{}' must have a limit for each row and drift class", path);
      verify(dataset, path);
      Matrix& limits =
          drift.try_emplace(site, RowRange{0, dataset.rows()}, dataset.cols()).first->second;
      dataset.read(limits.rows, H5T_NATIVE_DOUBLE, limits.values.data());
    }
  }

  RowSet read_row_list(const std::string& site_path) {
    const std::string path = std::string(layout::row_lists) + site_path;
    if (!unread_.contains(path)) return all_rows();
    RowSet rows;
    int32_t previous = -1;
    for (const int32_t row : read_integers(path)) {
      if (row <= previous || static_cast<size_t>(row) >= timeline.size()) {
        throw Error("'{}' must list rows below {} in rising order", path, timeline.size());
      }
      rows.add(static_cast<size_t>(previous = row));
    }
    return rows;
  }

  void add_site(Site site, const std::string& path) {
    if (site.path() != path) throw Error("'{}' must be stored as '{}'", path, site.path());
    if (site.layer >= static_cast<int>(most_layers))
      throw Error("'{}' is past the limit of {} layers", path, most_layers);
    const hdf5::Dataset dataset = take(path, H5T_FLOAT);
    const auto& shape = dataset.shape();
    StoredSite stored{
        shape.size() == 3 ? RowShape{shape[1], shape[2]} : RowShape{0, dataset.cols()},
        read_row_list(path)};
    if (stored.rows.size() != dataset.rows()) {
      throw Error("'{}' has {} rows where {} are needed", path, dataset.rows(), stored.rows.size());
    }
    if (stored.rows.empty()) return;
    sites.emplace(site, std::move(stored));
    storage_[site].offset = dataset.offset_of_floats();
    storage_[site].checksum = checksum_of(dataset);
  }

  hdf5::Handle file_;
  InputFile bytes_;
  MappedFile mapping_;  // only for attributes: the values would fill the memory
  std::set<std::string> unread_;
  mutable std::map<Site, Storage> storage_;
};

}  // namespace

std::unique_ptr<Trace> open_hdf5_trace(const std::filesystem::path& file) {
  MappedFile(file).reject_placeholder();
  return std::make_unique<Hdf5Trace>(file);
}

}  // namespace lockstep
