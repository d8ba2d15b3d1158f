#pragma once

#include <optional>

#include "harness/models/any_model.hpp"
#include "harness/numerics/numerics.hpp"
#include "harness/products/library.hpp"
#include "harness/trace/filter.hpp"
#include "harness/trace/sampled.hpp"
#include "reports/verdict.hpp"

namespace lockstep {

// What the user has said about how to judge. Whatever is unset comes from the trace or the model.
struct JudgeOptions {
  SiteFilter filter;
  std::optional<Precision> precision;
  std::optional<std::string> cache;
  const Profile* profile = nullptr;
  std::string numerics;  // single settings as JSON, which override the trace's and the profile's
  std::optional<QkOrder> qk_order;
  const reference::Products* products = nullptr;
  bool leaves_gpu_alone = false;  // for the sake of the user's engine, which may need all of it
  std::vector<std::vector<Token>> prompts =
      {};  // that the sequences must start with, in their order
  std::optional<RowSample> sample = {};
  std::optional<reports::Shard> shard = {};
  size_t threads = 1;
  bool allow_partial = false;
  bool allows_missing_sites = false;  // but not missing rows, as allow_partial does
  std::string_view excuse_for_gaps = "--allow-partial excuses that";
  bool requires_batch_invariance = false;
  bool names_causes = true;
  // A rerun that only asks where it diverges need not measure its power, or verify the dump's seal.
  bool audits = true;

  // Scalar products for a short job and cuBLAS or else OpenBLAS for a long one, unless the user
  // chose.
  reference::Compute compute_for(const AnyModel& model, size_t rows) const;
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
