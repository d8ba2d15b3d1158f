#include <algorithm>

#include "base/json_file.hpp"
#include "harness/trace/array_file.hpp"
#include "harness/trace/dump_files.hpp"
#include "harness/trace/dump_shape.hpp"
#include "harness/trace/dumped_tensor.hpp"
#include "harness/trace/layout.hpp"
#include "harness/trace/ranks.hpp"
#include "harness/trace/seal.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

TraceInfo read_meta(const Json& json) {
  require_format_version(field(json, "format_version", trace_format_version));
  TraceInfo info;
  for (const auto& [name, member] : trace_attributes) {
    if (has_field(json, name) && member != &TraceInfo::drift_classes)
      info.*member = json[name].is_string() ? json[name].get<std::string>() : json[name].dump();
  }
  return info;
}

class DumpFolder final : public Trace {
 public:
  // A rank's own meta.json stands in place of the one in `shared`.
  DumpFolder(const fs::path& folder, const fs::path& shared, const SitesFor& sites_for)
      : folder_(folder) {
    name = folder.string();
    require_finished(folder);
    const fs::path meta = (fs::exists(folder / "meta.json") ? folder : shared) / "meta.json";
    if (fs::exists(meta)) concerning("meta.json", [&] { take_meta(read_json_object(meta)); });
    std::vector<std::pair<StepFiles, RowRange>> steps;
    for (const auto& [number, path] : list_steps(folder))
      steps.push_back(add_step(static_cast<int32_t>(number), path, sites_for));
    read_seal(folder, fs::exists(meta) ? MappedFile(meta).text() : "", *this);
    passed_over = list_passed_over(folder);
    known_ = sites_for(info, timeline.longest());
    known_.add_declared(info.sites);
    if (!known_.needs_tokens && std::ranges::any_of(timeline.rows(), &RowInfo::token))
      throw Error(
          "it has a row for each token, and the model takes whole tensors; give "
          "lockstep.record the model's folder as `source`");
    const RowSet unrecorded = unrecorded_rows();
    std::erase_if(steps, [&](const auto& step) {
      if (!unrecorded.contains(step.second)) return false;
      if (step.first.empty()) return true;
      throw Error("'unrecorded_steps' lists the step of {}", shown(step.first.begin()->second));
    });
    if (steps.empty()) throw Error("all its steps are among the 'unrecorded_steps'");
    for (auto& [files, rows] : steps) add_sites(std::move(files), rows);
    for (auto& [site, tensor] : tensors_) {
      if (site.layout() == SiteLayout::Keys) tensor.stored.shape.width = timeline.longest();
      sites[site] = tensor.stored;
    }
    std::erase_if(known_.order, [&](Site site) { return !sites.contains(site); });
    info.sites = declaration_of(known_.order);
    list_loose_tensors(steps.size());
  }

  Matrix read(Site site, RowRange rows) const override { return tensors_.at(site).read(rows); }

 private:
  void take_meta(const Json& json) {
    info = read_meta(json);
    for (const auto& tensor : field(json, "tensors", std::vector<std::string>()))
      listed_.try_emplace(tensor, listed_.size());
  }

  std::string shown(const fs::path& file) const {
    return file.lexically_relative(folder_).string();
  }

  template <typename Work>
  std::invoke_result_t<Work> about(const fs::path& file, const Work& work) const {
    return concerning(shown(file), work);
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
  std::pair<StepFiles, RowRange> add_step(int32_t step, const fs::path& path,
                                          const SitesFor& sites_for) {
    StepFiles files = list_arrays(path);
    for (const auto& [array, file] : files) parts.push_back({shown(file), file});
    std::vector<int32_t> tokens = take_integers(files, "tokens");
    if (tokens.empty() && sites_for(info, 1).needs_tokens)
      throw Error(
          "{} is missing or empty; each step of a dump needs the ids that it was fed, and a model "
          "goes after --model",
          shown(path / "tokens.npy"));
    if (tokens.empty()) tokens = {0};
    const std::vector<int32_t> positions = take_integers(files, "positions", tokens.size());
    const std::vector<int32_t> sequences = take_integers(files, "sequences", tokens.size());
    const std::vector<int32_t> aged = take_integers(files, "quantize");
    if (aged.size() % 3 != 0)
      throw Error("the quantisations of step {} are not (sequence, begin, end) triples", step);
    for (size_t i = 0; i < aged.size(); i += 3)
      timeline.quantize({step, aged[i], aged[i + 1], aged[i + 2]});
    const std::vector<int32_t> triples = take_integers(files, "fork");
    if (triples.size() % 3 != 0)
      throw Error("the forks of step {} are not (sequence, source, length) triples", step);
    std::vector<Fork> forks;
    for (size_t i = 0; i < triples.size(); i += 3)
      forks.push_back({step, triples[i], triples[i + 1], triples[i + 2]});
    timeline.fork(forks);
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
    if (const auto scores = files.extract(layout::scores_file))
      about(scores.mapped(), [&] { add_scores(scores.mapped(), rows); });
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
        const bool is_other = !known_.has(file.key());
        if (listed_.contains(file.key()) || (is_other && known_.takes_any_name)) {
          add_loose_piece(file.key(), file.mapped(), listed, rows);
        } else if (!is_other || !known_.ignores_others) {
          add_piece(site_named(file.key()), file.mapped(), listed, rows);
        }
      });
    }
  }

  Site site_named(const std::string& text) const {
    try {
      return known_.parse(text);
    } catch (const Error& error) {
      throw Error("{} (--match pairs other names by value)", error.what());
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

  void add_scores(const fs::path& file, RowRange step) {
    std::vector<Sample*> chosen;
    for (Sample& sample : samples) {
      if (sample.row >= step.begin && sample.token != nothing_chosen) chosen.push_back(&sample);
    }
    const ArrayFile array(file);
    const size_t cols = array.size() / std::max<size_t>(chosen.size(), 1);
    if (cols == 0 || cols * chosen.size() != array.size() ||
        (array.shape().size() > 1 && array.shape().back() != cols))
      throw Error("it must have a row for each of the {} ids that were chosen", chosen.size());
    for (size_t i = 0; i < chosen.size(); ++i) {
      chosen[i]->scores = [file, i, cols] {
        std::vector<double> values(cols);
        ArrayFile(file).read(i * cols, values);
        return values;
      };
    }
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
    const auto [count, shape, lead] =
        interpret_shape(site, array.shape(), listed.empty() ? step.size() : listed.size(),
                        known == known_.shapes.end() ? std::nullopt : std::optional(known->second));
    DumpedTensor& tensor = tensors_[site];
    if (!tensor.pieces().empty() && tensor.pieces().back().rows.back() >= step.begin)
      throw Error("another file of this step also holds '{}'", site.path());
    tensor.add({file, shown(file), rows_held(listed, count, step), shape, lead});

    const StoredSite& stored = tensor.stored;
    const bool grows = site.layout() == SiteLayout::Keys;
    if (grows ? shape.heads != stored.shape.heads : shape.cols() != stored.shape.cols()) {
      throw Error("its rows are not shaped like those of the steps before");
    }
    for (const size_t row : tensor.pieces().back().rows) {
      // A wrong position is a verdict of its own, so it must not raise an error here.
      const size_t own_key =
          std::min(timeline.depth(row), static_cast<size_t>(timeline[row].position));
      if (grows && shape.width <= own_key) {
        throw Error("it has {} keys, and position {} needs one for each position up to its own",
                    shape.width, timeline[row].position);
      }
    }
  }

  // Any array may lie among an engine's own, so one that has no rows is only passed over.
  void add_loose_piece(const std::string& tensor, const fs::path& file,
                       const std::vector<int32_t>& listed, RowRange step) {
    DumpedTensor& own = others_[tensor];
    size_t lead = 1;
    for (const DumpedTensor::Piece& piece : own.pieces()) lead = std::max(lead, piece.lead);
    const auto logits = known_.shapes.find({sites::logits});
    const auto found =
        find_rows(ArrayFile(file).shape(), listed.empty() ? step.size() : listed.size(),
                  logits != known_.shapes.end() ? logits->second.width : 0, lead);
    if (found)
      own.add({file, shown(file), rows_held(listed, found->rows, step), found->row, found->lead});
  }

  void list_loose_tensors(size_t steps) {
    for (auto& [own_name, tensor] : others_) {
      const std::vector<DumpedTensor::Piece>& pieces = tensor.pieces();
      RowShape& shape = tensor.stored.shape;
      const auto is_as_wide = [&](const auto& piece) { return piece.shape.cols() == shape.cols(); };
      const auto has_its_heads = [&](const auto& piece) {
        return shape.heads > 0 && (piece.lead > 1 ? piece.lead : piece.shape.heads) == shape.heads;
      };
      const bool grows = !std::ranges::all_of(pieces, is_as_wide);
      for (const auto& piece : grows ? pieces : std::vector<DumpedTensor::Piece>())
        shape.width = std::max(shape.width, piece.shape.width);
      // One that only the last step lacks is kept, as that shows an engine that died.
      const bool is_in_every_step =
          pieces.size() == steps ||
          (!pieces.empty() && pieces.size() + 1 == steps &&
           timeline.step_of(pieces.back().rows.back()).end < timeline.size());
      const size_t widest_row = shape.cols();
      if (!is_in_every_step || (grows && !std::ranges::all_of(pieces, has_its_heads))) tensor = {};
      loose.push_back({own_name, tensor.stored, grows,
                       [held = &tensor](RowRange rows) { return held->read(rows); }, widest_row});
    }
    is_loose_in_order = std::ranges::all_of(
        loose, [&](const LooseTensor& one) { return listed_.contains(one.name); });
    if (is_loose_in_order)
      std::ranges::sort(loose, {}, [&](const LooseTensor& one) { return listed_[one.name]; });
  }

  fs::path folder_;
  KnownSites known_;
  std::map<std::string, size_t> listed_;  // the places of the tensors that meta.json lists
  std::map<Site, DumpedTensor> tensors_;
  std::map<std::string, DumpedTensor> others_;
};

}  // namespace

std::unique_ptr<Trace> open_dump_folder(const fs::path& folder, const SitesFor& sites_for) {
  const NumberedFolders folders = list_ranks(folder);
  if (folders.empty()) return std::make_unique<DumpFolder>(folder, folder, sites_for);
  require_finished(folder);
  std::optional<KnownSites> known;
  const auto with_parts = [&](const TraceInfo& info, size_t longest) {
    if (!known) known = sites_for(info, longest);
    return sites_of_a_rank(*known);
  };
  std::vector<std::unique_ptr<Trace>> ranks;
  for (const auto& [number, path] : folders) {
    ranks.push_back(concerning(path.filename().string(), [&, own = path] {
      return std::make_unique<DumpFolder>(own, folder, with_parts);
    }));
  }
  auto joined = join_ranks(std::move(ranks), known.value());
  joined->name = folder.string();
  return joined;
}

}  // namespace lockstep
