#pragma once

#include <optional>

#include "harness/compare/compare.hpp"
#include "harness/numerics/numerics.hpp"
#include "harness/products/library.hpp"
#include "harness/trace/filter.hpp"
#include "harness/trace/sampled.hpp"
#include "reports/verdict.hpp"

namespace lockstep {

// How to judge. Whatever is unset comes from the trace or the graph.
struct JudgeOptions {
  // What is judged.
  SiteFilter filter;
  std::optional<RowSample> sample = {};
  std::optional<reports::Shard> shard = {};

  // How the engine may round.
  std::optional<Precision> precision;
  std::optional<std::string> cache;
  const Profile* profile = nullptr;
  std::string numerics;  // single settings as JSON, which override the trace's and the profile's
  std::optional<QkOrder> qk_order;

  // The ids that the first sequence must start with, and those for each sequence in their order.
  std::vector<Token> input = {};
  std::vector<std::vector<Token>> prompts = {};
  // The id that a prompt starts with, if any. It is asked for only to explain wrong ids.
  std::function<std::optional<Token>()> bos = [] { return std::nullopt; };

  // Another run of the same input, which the ids are held to. So are the values, in place of
  // replay, if there are limits, or no graph, or `replays` is off.
  const Trace* expected = nullptr;
  std::optional<Limits> limits = {};
  bool replays = true;

  bool allow_partial = false;
  bool allows_missing_sites = false;  // but not missing rows, as allow_partial does
  std::string_view excuse_for_gaps = "--allow-partial excuses that";
  bool requires_batch_invariance = false;
  bool names_causes = true;
  bool measures_effect = false;  // of a divergence on the logits, which takes a run of the model
  std::optional<int> faulty_layer = {};  // of replies, if a bisection has found it
  // A rerun that only asks where it diverges need not measure its power, or verify the dump's seal.
  bool audits = true;

  size_t threads = 1;
  const reference::Products* products = nullptr;  // the scalar ones, unless a command chooses
  bool leaves_gpu_alone = false;  // for the sake of the user's engine, which may need all of it
};

struct ResolvedNumerics {
  Numerics numerics;
  reports::NumericsUsed used;
};

// From `stated`, else from the trace's attributes, else from its values.
ResolvedNumerics resolve_numerics(const Trace& trace, const JudgeOptions& stated);

// Never fitted from the values, which would hide a pairing fault.
QkOrder resolve_qk_order(const Trace& trace, std::optional<QkOrder> stated, QkOrder fallback);

}  // namespace lockstep
