#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "base/files.hpp"
#include "harness/trace/row_set.hpp"
#include "model/site.hpp"
#include "reference/tensor/tensor_type.hpp"
#include "reference/tensor/timeline.hpp"

namespace lockstep {

using reference::RowShape;

inline constexpr int trace_format_version = 1;
void require_format_version(int version);

// A trace's root attributes, as text. One that the trace lacks is empty.
struct TraceInfo {
  std::string model;  // an absolute path
  std::string architecture_id;
  std::string weights_id;
  std::string config;  // JSON
  std::string qk_order;
  std::string backend;
  std::string device;
  std::string precision;
  std::string kv;
  std::string numerics;  // JSON
  std::string injected;  // separated by spaces
  std::string writer;
  std::string drift_classes;  // of a golden, between commas
  std::string sites;     // if any is not built in: the paths of all, in graph order, between spaces
  std::string map = {};  // JSON: the engine's own names, if its tensors were paired with the sites
  // How far the logits are from those of a run that nothing observed, over their length.
  std::string unobserved_change = {};
  std::string sampling = {};  // JSON: the sampler's settings. Without them it is greedy.
  std::string inputs = {};    // "embeddings", if it was fed those in place of some ids
  std::string shares = {};    // JSON: which ranks hold which columns, if it was joined from several
  std::string engine = {};    // its name and version
  std::string generations = {};     // JSON: for each reply, the rows that its ids were chosen from
  std::string embedded_steps = {};  // JSON: with `inputs`, the only steps that were fed embeddings
  std::string unmodelled = {};      // inputs of the engine that no graph has, such as its own mask
  std::string ranks = {};           // how many the engine ran on
  std::string run = {};             // the same for all the ranks of one recording
  std::string altered = {};  // in a copy of a dump: the files that had changed since its recording
  std::string unrecorded_steps = {};  // JSON: they stand for cached tokens, and hold no tensors
  std::string adapter = {};           // the absolute path of a LoRA adapter on the model
  std::string overrides = {};         // JSON: settings that replaced those of config.json
  std::string left_out = {};          // in words: what the recorder could not follow
};

// One that does not state its weights may have any.
inline bool have_other_weights(const TraceInfo& a, const TraceInfo& b) {
  return !a.weights_id.empty() && !b.weights_id.empty() && a.weights_id != b.weights_id;
}

struct TraceAttribute {
  const char* name;
  std::string TraceInfo::*member;
};

inline constexpr auto trace_attributes = std::to_array<TraceAttribute>({
    {"model", &TraceInfo::model},
    {"architecture_id", &TraceInfo::architecture_id},
    {"weights_id", &TraceInfo::weights_id},
    {"config", &TraceInfo::config},
    {"qk_order", &TraceInfo::qk_order},
    {"backend", &TraceInfo::backend},
    {"device", &TraceInfo::device},
    {"precision", &TraceInfo::precision},
    {"kv", &TraceInfo::kv},
    {"numerics", &TraceInfo::numerics},
    {"injected", &TraceInfo::injected},
    {"writer", &TraceInfo::writer},
    {"drift_classes", &TraceInfo::drift_classes},
    {"sites", &TraceInfo::sites},
    {"map", &TraceInfo::map},
    {"unobserved_change", &TraceInfo::unobserved_change},
    {"sampling", &TraceInfo::sampling},
    {"inputs", &TraceInfo::inputs},
    {"shares", &TraceInfo::shares},
    {"engine", &TraceInfo::engine},
    {"generations", &TraceInfo::generations},
    {"embedded_steps", &TraceInfo::embedded_steps},
    {"unmodelled", &TraceInfo::unmodelled},
    {"ranks", &TraceInfo::ranks},
    {"run", &TraceInfo::run},
    {"altered", &TraceInfo::altered},
    {"unrecorded_steps", &TraceInfo::unrecorded_steps},
    {"adapter", &TraceInfo::adapter},
    {"overrides", &TraceInfo::overrides},
    {"left_out", &TraceInfo::left_out},
});

struct StoredSite {
  RowShape shape;
  RowSet rows;
  std::string stream = {};  // that those are rows of
};

// A tensor under the engine's own name, which is no site until it is paired with one.
struct LooseTensor {
  std::string name;
  StoredSite stored;
  bool grows = false;  // its heads widen from step to step, as scores do
  std::function<Matrix(RowRange)> read;
  size_t widest_row = 0;  // also if only some steps have it, which leaves `stored` empty
  std::vector<size_t> columns_by_rank = {};  // if it is joined from ranks
};

// An id that the engine chose from a row's logits.
struct Sample {
  size_t row;
  Token token;
  // What a logits processor made of them, if the trace has that.
  std::function<std::vector<double>()> scores = {};
};

// In place of a sampled id.
inline constexpr Token nothing_chosen = -1;

// A file or dataset that a trace is read from.
struct StoredPart {
  std::string name;
  std::filesystem::path file = {};  // empty if it is verified whenever it is read
  std::string checksum = {};        // as its writer states it, if it does
};

struct Replies;

// A recorded run. Values stay in the file until they are read.
class Trace {
 public:
  virtual ~Trace() = default;

  // `rows` must be among those that the site holds. Throws if the site's data is damaged.
  // Several threads may read at once.
  virtual Matrix read(Site site, RowRange rows) const = 0;

  // Throws if there is no such stream.
  const Timeline& timeline_of(const std::string& stream) const;
  RowSet all_rows(const std::string& stream = {}) const {
    return RowSet({0, timeline_of(stream).size()});
  }
  RowSet rows_of(Site site) const {
    const auto found = sites.find(site);
    return found == sites.end() ? RowSet() : found->second.rows;
  }

  std::vector<Site> sites_in_order() const;
  // The rows that were fed an embedding in place of an id.
  RowSet embedded_rows() const;
  // The rows that the engine took from a cache, of which only the ids are known.
  RowSet unrecorded_rows() const;

  // Of a trace that this one is made from.
  void add_storage_of(const Trace& other, const std::string& folder);

  std::string name;  // for messages
  TraceInfo info;
  Timeline timeline;  // of the main stream
  std::map<std::string, Timeline> other_streams;
  std::map<Site, StoredSite> sites;
  std::vector<LooseTensor> loose;
  bool is_loose_in_order = false;  // in that of their computing
  std::vector<Sample> samples;
  std::shared_ptr<Replies> replies;  // if there are only those, in place of rows and sites
  std::map<Site, Matrix> drift;      // a golden's limits, by row and drift class
  size_t unchecked_datasets = 0;     // those without a checksum
  std::vector<StoredPart> parts;
  std::vector<std::string> altered;      // what a dump's seal shows to be missing, new or edited
  std::vector<std::string> gaps;         // in how it was joined from ranks; they hide no divergence
  std::vector<std::string> passed_over;  // files that may hold tensors, and were not read
  std::shared_ptr<const ScratchFolder> scratch;  // that holds its files, if they were converted
};

// What a model, or another trace of it, tells about a trace's sites.
struct KnownSites {
  std::map<Site, RowShape> shapes;  // raw files have none of their own
  std::vector<Site> order;
  std::map<std::string, Site, std::less<>> aliases;  // such as a module's path
  bool ignores_others = false;  // there is no graph to say which other modules the model has

  bool takes_any_name = false;  // as a loose tensor
  bool needs_tokens = true;     // if not, a step without any is one call, and one row

  bool has(std::string_view text) const;
  // Throws unless the text names a built-in site or one of these.
  Site parse(std::string_view text) const;
  // Also takes the names in a trace's `sites`.
  void add_declared(std::string_view sites);
};
using SitesFor = std::function<KnownSites(const TraceInfo& info, size_t longest_sequence)>;

KnownSites sites_of(const Trace& trace);
// As TraceInfo::sites.
std::string declaration_of(std::span<const Site> order);

// lockstep_dump.h keeps this file locked, and removes it when the engine ends normally.
inline constexpr const char* writer_lock_file = "lockstep.lock";

std::unique_ptr<Trace> open_hdf5_trace(const std::filesystem::path& file);
std::unique_ptr<Trace> open_dump_folder(const std::filesystem::path& folder,
                                        const SitesFor& sites_for);

}  // namespace lockstep
