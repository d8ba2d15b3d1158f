#include <algorithm>

#include "engine/model/json_file.hpp"
#include "harness/support/files.hpp"
#include "harness/trace/array_file.hpp"
#include "harness/trace/dump_shape.hpp"
#include "harness/trace/trace.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// One step's arrays, by name without the extension.
using StepFiles = std::map<std::string, fs::path>;

StepFiles list_arrays(const fs::path& folder) {
  StepFiles files;
  for (const fs::path& path : fs::directory_iterator(folder)) {
    // macOS leaves hidden twins of the files that it copies.
    if (!ArrayFile::has_known_extension(path) || path.filename().string().starts_with('.'))
      continue;
    if (!files.emplace(path.stem().string(), path).second)
      throw Error("'{}' is there in two formats", path.stem().string());
  }
  return files;
}

std::map<size_t, fs::path> list_steps(const fs::path& folder) {
  constexpr std::string_view prefix = "step";
  std::map<size_t, fs::path> steps;
  for (const fs::path& path : fs::directory_iterator(folder)) {
    const std::string name = path.filename().string();
    if (!fs::is_directory(path) || !name.starts_with(prefix)) continue;
    const size_t number =
        concerning(name, [&] { return parse_count(name.substr(prefix.size()), "step number"); });
    if (!steps.emplace(number, path).second)
      throw Error("there are two folders for step {}", number);
  }
  if (steps.empty()) return {{0, folder}};
  if (const StepFiles stray = list_arrays(folder); !stray.empty()) {
    throw Error("'{}' is beside the step folders, not in one",
                stray.begin()->second.filename().string());
  }
  return steps;
}

TraceInfo read_meta(const fs::path& file) {
  const Json json = read_json_object(file);
  require_format_version(field(json, "format_version", trace_format_version));
  TraceInfo info;
  for (const auto& [name, member] : trace_attributes) {
    if (has_field(json, name) && member != &TraceInfo::drift_classes)
      info.*member = json[name].is_string() ? json[name].get<std::string>() : json[name].dump();
  }
  return info;
}

void require_finished(const fs::path& folder) {
  if (fs::exists(folder / "UNFINISHED")) {
    throw Error(
        "its writer did not finish, or found an older dump there; delete the file UNFINISHED to "
        "judge what is there");
  }
  // A writer that is still alive may be the one that asks for the verdict.
  if (fs::exists(folder / writer_lock_file) && !InputFile(folder / writer_lock_file).is_locked()) {
    throw Error(
        "its writer did not finish: it ended without lockstep_dump_close or a normal exit; delete "
        "the file {} to judge what is there",
        writer_lock_file);
  }
}

class DumpFolder final : public Trace {
 public:
  DumpFolder(const fs::path& folder, const SitesFor& sites_for) : folder_(folder) {
    name = folder.string();
    require_finished(folder);
    if (fs::exists(folder / "meta.json"))
      info = concerning("meta.json", [&] { return read_meta(folder / "meta.json"); });
    std::vector<std::pair<StepFiles, RowRange>> steps;
    for (const auto& [number, path] : list_steps(folder))
      steps.push_back(add_step(static_cast<int32_t>(number), path));
    known_ = sites_for(info, timeline.longest());
    known_.add_declared(info.sites);
    for (auto& [files, rows] : steps) add_sites(std::move(files), rows);
    std::erase_if(known_.order, [&](Site site) { return !sites.contains(site); });
    info.sites = declaration_of(known_.order);
    for (auto& [site, stored] : sites) {
      if (site.layout() == SiteLayout::Keys) stored.shape.width = timeline.longest();
    }
  }

  Matrix read(Site site, RowRange rows) const override {
    const RowShape shape = sites.at(site).shape;
    const size_t heads = std::max<size_t>(shape.heads, 1);
    Matrix values(rows, shape.cols());
    for (const Piece& piece : pieces_.at(site)) {
      if (piece.rows.back() < rows.begin || piece.rows.front() >= rows.end) continue;
      about(piece.file, [&] {
        const ArrayFile array(piece.file);
        const size_t width = piece.cols / heads;
        for (size_t index = 0; index < piece.rows.size(); ++index) {
          const size_t row = piece.rows[index];
          for (size_t head = 0; row >= rows.begin && row < rows.end && head < heads; ++head) {
            array.read(index * piece.cols + head * width,
                       values[row].subspan(head * shape.width, std::min(width, shape.width)));
          }
        }
      });
    }
    return values;
  }

 private:
  // One file's share of a site.
  struct Piece {
    fs::path file;
    std::vector<size_t> rows;
    size_t cols;
  };

  template <typename Work>
  std::invoke_result_t<Work> about(const fs::path& file, const Work& work) const {
    return concerning(file.lexically_relative(folder_).string(), work);
  }

  // Takes an optional array of integers out of `files`. Unless `count` is 0, it must have as many.
  std::vector<int32_t> take_integers(StepFiles& files, const std::string& array,
                                     size_t count = 0) const {
    const auto file = files.extract(array);
    if (!file) return {};
    return about(file.mapped(), [&] {
      std::vector<int32_t> values = ArrayFile(file.mapped()).integers();
      if (count > 0 && values.size() != count)
        throw Error("it has {} values for {} tokens", values.size(), count);
      return values;
    });
  }

  // Returns its rows, and the files that are left for its sites.
  std::pair<StepFiles, RowRange> add_step(int32_t step, const fs::path& path) {
    StepFiles files = list_arrays(path);
    const std::vector<int32_t> tokens = take_integers(files, "tokens");
    if (tokens.empty())
      throw Error("{} is missing or empty",
                  (path / "tokens.npy").lexically_relative(folder_).string());
    const std::vector<int32_t> positions = take_integers(files, "positions", tokens.size());
    const std::vector<int32_t> sequences = take_integers(files, "sequences", tokens.size());
    const std::vector<int32_t> aged = take_integers(files, "quantize");
    if (aged.size() % 3 != 0)
      throw Error("the quantisations of step {} are not (sequence, begin, end) triples", step);
    for (size_t i = 0; i < aged.size(); i += 3)
      timeline.quantize({step, aged[i], aged[i + 1], aged[i + 2]});
    const std::vector<int32_t> rewinds = take_integers(files, "rewind");
    if (rewinds.size() % 2 != 0)
      throw Error("the rewinds of step {} are not (sequence, length) pairs", step);
    for (size_t i = 0; i < rewinds.size(); i += 2)
      timeline.rewind({step, rewinds[i], rewinds[i + 1]});

    const RowRange rows{timeline.size(), timeline.size() + tokens.size()};
    for (size_t i = 0; i < tokens.size(); ++i) {
      const int32_t sequence = sequences.empty() ? 0 : sequences[i];
      timeline.append(
          {tokens[i],
           positions.empty() ? static_cast<int32_t>(timeline.length(sequence)) : positions[i], step,
           sequence});
    }
    add_samples(take_integers(files, "sampled"), rows);
    return {std::move(files), rows};
  }

  void add_sites(StepFiles files, RowRange rows) {
    // A list of rows sorts after its site, which takes it.
    while (!files.empty()) {
      const auto file = files.extract(files.begin());
      const std::vector<int32_t> listed = take_integers(files, file.key() + ".rows");
      about(file.mapped(), [&] {
        if (file.key().ends_with(".rows"))
          throw Error("it lists the rows of a site that is absent");
        if (!known_.ignores(file.key()))
          add_piece(known_.parse(file.key()), file.mapped(), listed, rows);
      });
    }
  }

  void add_samples(const std::vector<int32_t>& chosen, RowRange step) {
    if (chosen.empty()) return;
    std::vector<size_t> rows;
    for (size_t row = step.begin; row < step.end; ++row) {
      if (chosen.size() == step.size() || timeline.is_last(row)) rows.push_back(row);
    }
    if (rows.size() != chosen.size()) {
      throw Error("step {} samples {} ids for {} sequences", timeline[step.begin].step,
                  chosen.size(), rows.size());
    }
    for (size_t i = 0; i < rows.size(); ++i) samples.push_back({rows[i], chosen[i]});
  }

  static std::vector<size_t> rows_held(const std::vector<int32_t>& listed, size_t count,
                                       RowRange step) {
    if (!listed.empty() && listed.size() != count)
      throw Error("it has {} rows and its list {}", count, listed.size());
    std::vector<size_t> rows(count);
    for (size_t i = 0; i < count; ++i) {
      rows[i] =
          listed.empty() ? step.end - count + i : step.begin + static_cast<uint32_t>(listed[i]);
      if (rows[i] >= step.end || (i > 0 && rows[i] <= rows[i - 1])) {
        throw Error("its list must give rows below {} in rising order", step.size());
      }
    }
    return rows;
  }

  void add_piece(Site site, const fs::path& file, const std::vector<int32_t>& listed,
                 RowRange step) {
    const ArrayFile array(file);
    // A router's choice is the one site of integers, and it has no built-in name.
    if (array.holds_integers() && site.name.is_built_in())
      throw Error("it must hold floating-point values");
    if (site.layer >= static_cast<int>(most_layers))
      throw Error("it is past the limit of {} layers", most_layers);
    const auto known = known_.shapes.find(site);
    const auto [count, shape] =
        interpret_shape(site, array.shape(), listed.empty() ? step.size() : listed.size(),
                        known == known_.shapes.end() ? std::nullopt : std::optional(known->second));
    if (sites.contains(site) && pieces_[site].back().rows.back() >= step.begin)
      throw Error("another file of this step also holds '{}'", site.path());
    const Piece& piece =
        pieces_[site].emplace_back(Piece{file, rows_held(listed, count, step), shape.cols()});

    StoredSite& stored = sites.try_emplace(site, StoredSite{shape, {}}).first->second;
    const bool grows = site.layout() == SiteLayout::Keys;
    if (grows ? shape.heads != stored.shape.heads : shape.cols() != stored.shape.cols()) {
      throw Error("its rows are not shaped like those of the steps before");
    }
    for (const size_t row : piece.rows) {
      // A wrong position is a verdict of its own, so it must not raise an error here.
      const size_t own_key =
          std::min(timeline.depth(row), static_cast<size_t>(timeline[row].position));
      if (grows && shape.width <= own_key) {
        throw Error("it has {} keys, and position {} needs one for each position up to its own",
                    shape.width, timeline[row].position);
      }
      stored.rows.add(row);
    }
  }

  fs::path folder_;
  KnownSites known_;
  std::map<Site, std::vector<Piece>> pieces_;
};

}  // namespace

std::unique_ptr<Trace> open_dump_folder(const fs::path& folder, const SitesFor& sites_for) {
  return std::make_unique<DumpFolder>(folder, sites_for);
}

}  // namespace lockstep
