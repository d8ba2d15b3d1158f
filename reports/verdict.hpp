#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

// A judgement as plain data. Every report format is rendered from this alone.
namespace lockstep::reports {

// The values are the exit statuses.
enum class Outcome { Pass = 0, Diverged = 1, Error = 2 };

// Stands for a ratio that is not finite, which JSON cannot hold.
inline constexpr double infinite_ratio = 1e300;

inline double bounded(double figure) { return std::isfinite(figure) ? figure : infinite_ratio; }

struct Place {
  std::optional<int> layer;
  std::string site;

  std::string path() const {
    return layer ? "layers/" + std::to_string(*layer) + "/" + site : site;
  }
};

struct Setting {
  std::string text;
  bool is_number = false;
};

struct FittedParameter {
  std::string name;
  Setting found;
  std::optional<Setting> own;  // what the model says
};

// Keys at consecutive positions of one sequence.
struct KeyRun {
  int32_t sequence = 0;
  int32_t first = 0;
  int32_t last = 0;
  std::optional<int> layer = {};  // if they are another layer's
  bool is_zeroed = false;         // zeros were read in their place
};

// The keys that one row should attend to, and those that it did, in the order of the cache.
struct KeysOfRow {
  int32_t sequence = 0;
  int32_t position = 0;
  std::vector<KeyRun> meant;
  std::vector<KeyRun> read;
};

// A fault that accounts for a finding.
struct Cause {
  std::string name;
  std::string summary;  // "the engine uses another RoPE base (...)"
  std::string evidence;
  std::string advice;
  std::optional<FittedParameter> parameter;
  std::vector<KeysOfRow> keys = {};  // for wrong-keys: of up to 64 rows, in the order of the run
};

struct Stretch {
  size_t first = 0;
  size_t last = 0;
};

// The places on one axis of a tensor that have a wrong value.
struct AxisPattern {
  size_t size = 0;
  size_t count = 0;
  Stretch range;
  // If they repeat: `run` places in a row, once in every `period`.
  size_t period = 0;
  size_t run = 0;
  std::vector<Stretch> stretches;
};

// What a site's wrong values have in common.
struct Pattern {
  std::vector<Stretch> positions;
  std::vector<Stretch> columns;  // within a head
  size_t width = 0;
  std::string phase;   // "prefill", "decode" or "cached", if only such steps are wrong
  std::string values;  // "zero", "nan" or "inf", if all of them are
  std::optional<double> factor;
  std::vector<int32_t> sequences;  // that are wrong, if others are right
  std::vector<AxisPattern> axes;   // if the rows are no tokens
};

// A site that is wrong, shown by the worst value of its earliest wrong row.
struct Finding {
  Place place;
  std::string method;
  std::optional<Place> after;  // where the judged span began, if sites between were missing
  std::vector<size_t> heads;   // wrong in any row
  size_t head_count = 0;
  int32_t sequence = 0;
  int32_t position = 0;
  int32_t step = 0;
  int32_t token = 0;
  std::optional<std::string> token_text;  // any bytes
  size_t head = 0;
  size_t column = 0;
  double expected = 0;
  double actual = 0;
  double limit = 0;
  std::optional<double> noise;  // under replay
  double ratio = 0;             // error over limit
  size_t wrong_rows = 0;
  size_t rows = 0;
  bool is_pooled = false;  // no one value is past its limit, and the ratio is of many together
  std::optional<Cause> cause;
  std::vector<std::string> candidates;  // without a cause: the faults that cannot be ruled out
  std::optional<Pattern> pattern;
  std::optional<std::string> module;  // transformers' path
  std::optional<std::string> tensor;  // the engine's own name
  std::optional<size_t> rank;
  bool is_partial_sum = false;  // it is in that rank's part, before the parts are summed
  std::vector<size_t> experts;  // to blame, or wrongly chosen
  bool is_choice = false;       // the values are the numbers of experts
  std::optional<std::vector<size_t>>
      index;                      // of its value in the tensor, if the rows are no tokens
  std::vector<std::string> axes;  // what the numbers of that index count, if that is known
  // Of patches or frames: the worst ratio of each, in the image or clip of that index, as levels.
  std::string levels;
};

enum class SiteStatus {
  Agrees,
  Diverges,
  Inherits,  // its inputs were not finite
  Unjudged,  // its noise rivals its signal
  Missing,
  Omitted,  // scores or probabilities that were not recorded
};

struct WorstValue {
  int32_t position = 0;
  size_t head = 0;
  size_t column = 0;
  double expected = 0;
  double actual = 0;
  double ratio = 0;
  int32_t sequence = 0;
};

// One head's probabilities, as levels by row and key.
struct AttentionPicture {
  size_t head = 0;
  size_t rows = 0;
  size_t keys = 0;
  std::string expected;
  std::string actual;
  size_t context = 0;  // how many positions the keys stand for; older verdicts say 0
};

// The rows of one sequence, those that chose one expert, or one rank's share of every row.
struct GroupResult {
  int64_t id = 0;
  size_t rows = 0;
  size_t wrong_rows = 0;
  double ratio = 0;  // the worst
};

// A site's errors by one kind of group.
struct Breakdown {
  std::string by;                   // "sequence", "expert", "rank", or "part" of a sum over ranks
  std::vector<GroupResult> groups;  // by rising id
  size_t left_out = 0;              // groups that are no worse than these
};

// reports/levels.hpp gives the scales.
struct SiteDetail {
  size_t heads = 0;
  size_t bins = 0;
  std::string levels;  // of the ratio, by head and stretch of rows
  std::vector<WorstValue> worst;
  std::vector<AttentionPicture> pictures;
  // Only for a site with a wrong value, so that a pass does not pay for them.
  std::vector<Breakdown> breakdowns = {};
  std::vector<int32_t> sequences = {};  // of each of the verdict's tokens, if the run has several
};

// The first row of a stretch.
struct TokenLabel {
  int32_t position = 0;
  int32_t id = 0;
  std::optional<std::string> text;  // any bytes
};

struct SiteResult {
  Place place;
  SiteStatus status = SiteStatus::Agrees;
  double ratio = 0;  // the worst in any row
  // The smallest error in a factor that would fail a typical head or row.
  std::optional<double> sensitivity = {};
  std::optional<SiteDetail> detail = {};

  bool judged() const { return status <= SiteStatus::Inherits; }
  bool is_recorded() const { return status < SiteStatus::Missing; }
};

// Relative figures are the largest |actual - expected| / |expected| of any row.
struct LogitDrift {
  size_t rows = 0;
  size_t same_top = 0;
  double relative = 0;
  double largest_difference = 0;
  double mean_kl = 0;
  double largest_kl = 0;
  bool knows_top = true;  // replies may tell only the chosen token

  double top_agreement() const { return static_cast<double>(same_top) / static_cast<double>(rows); }
};

struct LayerDrift {
  int layer = 0;
  double relative = 0;
};

struct NumericsUsed {
  std::string precision;
  std::string kv;
  std::string attention;
  std::string source;  // "flags", "trace", "inferred" or "assumed"
  std::string profile = {};
  // What the trace declared, beside its precision, that widened the limits: "split_k=8".
  std::vector<std::string> declared = {};
  // The schemes by which the engine was said to quantise, if any.
  std::string weights = {};
  std::string activations = {};
};

struct Invariant {
  std::string name;
  std::string claim;
  std::string method;            // "exact" or "replay"
  std::optional<Finding> first;  // none if it holds
};

// What the logits do when the reference computes the suspect ops.
struct Blame {
  std::vector<Place> replaced;
  bool showed = false;    // they failed before
  bool recovers = false;  // they pass after
  double drift_before = 0;
  double drift_after = 0;
};

struct Bisection {
  size_t original_rows = 0;
  size_t trials = 0;
  std::vector<int32_t> tokens;
  std::vector<size_t> steps;
  std::optional<Blame> blame;
};

// A step in which a sweep's first diverging site is wrong.
struct SweepFailure {
  std::string model;
  size_t rows = 0;
  size_t context = 0;  // at the end of the step
};

struct Sweep {
  std::vector<std::string> models;
  std::set<size_t> sizes;  // of steps, and of contexts
  size_t runs = 0;
  size_t rows = 0;  // judged, in all runs
  std::vector<SweepFailure> failures;
};

// One of the tests that replies are held to.
struct ReplyTest {
  std::string by;  // "run", "condition", "phase", "position", "reply", "token" or "direction"
  std::string name;
  size_t rows = 0;
  double error = 0;  // in units of the noise
  double limit = 1;
  std::optional<int32_t> wrong_from = {};  // a position

  double ratio() const { return bounded(error / limit); }
};

// A server's run of only some of the model's layers.
struct Cut {
  size_t first_layer = 0;
  size_t layers = 0;
  double ratio = 0;  // above 1 if it diverges
};

struct RepliesJudged {
  size_t count = 0;
  double kl_of_rounding = 0;     // what the mean KL would be from rounding alone
  std::vector<ReplyTest> tests;  // the first is of all the replies together
  std::vector<std::string> assumed;
  std::vector<Cut> cuts;  // of a bisection; the rest then describes the shortest that diverges
};

inline constexpr size_t most_shards = 100'000;

// The part of a model's layers that one process judged.
struct Shard {
  size_t index = 1;
  size_t count = 1;
  std::string job = {};  // the same for all the shards of one trace and one set of options
};

struct GateCase;

// A shard of a gate, or several verdicts merged.
struct Gate {
  std::string manifest;
  std::string manifest_id;
  size_t shard = 1;
  size_t shards = 1;
  std::vector<GateCase> cases;
  std::vector<std::string> updates;  // what moved in each golden

  const GateCase* first_diverged() const;  // null if none does
};

struct Verdict {
  Outcome outcome = Outcome::Error;
  std::string error;

  std::string model;
  std::string candidate;
  std::string engine;  // its name and version, if the trace tells them
  std::string graph;   // what made the graph, unless it is built in
  std::vector<std::string> injected;
  size_t rows = 0;
  std::vector<size_t> steps;
  std::vector<TokenLabel> tokens;
  std::string method;  // "replay", "replies", "exact", "tolerance", "golden" or "drift"
  std::string claim;   // "model": wiring and kernels were held to a graph that is not the engine's
  std::string products;  // how replay multiplied: "scalar", "openblas" or "cublas"
  std::optional<NumericsUsed> numerics;

  std::vector<Finding> findings;      // the first divergence comes first
  std::vector<SiteResult> sites;      // in graph order
  std::optional<size_t> judged_rows;  // at any site past the embedding; older verdicts do not say
  bool reaches_logits = false;
  bool is_of_tokens =
      true;  // if not, a step is a call of a module, whose result stands for the logits
  // The smallest relative error in one attention's or FFN's output that would have failed.
  std::optional<double> sees;
  std::vector<std::string> trusted;  // what was not judged, in words
  std::optional<LogitDrift> logit_drift;
  std::vector<LayerDrift> layer_drift;
  // With these, the rest describes the run of the first that fails or, if all hold, the first run.
  std::vector<Invariant> invariants;
  std::optional<Bisection> bisection;  // the rest describes its smallest input
  std::optional<Sweep> sweep;  // the rest describes its first failure, shrunk, or else its last run
  std::optional<RepliesJudged> replies;
  std::optional<Gate> gate;    // the rest describes its first case that diverges, if any
  std::optional<Shard> shard;  // the rest describes only its layers
  std::vector<std::string> warnings;
  std::vector<std::string> notes;
  std::string next;  // after a divergence: the command that tells more

  size_t judged() const {
    size_t count = 0;
    for (const SiteResult& site : sites) count += site.judged() ? 1 : 0;
    return count;
  }

  // A pass of several runs is as weak as the weakest.
  void add_weaknesses_of(const Verdict& part) {
    sees = std::max(sees, part.sees);
    for (const std::string& words : part.trusted) {
      if (std::ranges::count(trusted, words) == 0) trusted.push_back(words);
    }
  }
};

struct GateCase {
  std::string name;
  bool is_skipped = false;  // its verdict is then an error that says why
  bool may_be_skipped = false;
  Verdict verdict;

  bool fails() const { return verdict.outcome != Outcome::Pass && !(is_skipped && may_be_skipped); }
};

inline const GateCase* Gate::first_diverged() const {
  const auto first = std::ranges::find(cases, Outcome::Diverged,
                                       [](const GateCase& one) { return one.verdict.outcome; });
  return first != cases.end() ? &*first : nullptr;
}

}  // namespace lockstep::reports
