#pragma once

#include "harness/findings/tally.hpp"
#include "harness/language/pairing.hpp"
#include "harness/numerics/numerics.hpp"
#include "harness/trace/aligned.hpp"
#include "harness/trace/filter.hpp"

// Holding one trace to another's values, which needs no model.
namespace lockstep {

struct TracePair {
  const AlignedTrace& expected;
  const AlignedTrace& actual;
  const Pairing& pairing;
  reference::Compute compute = {};

  // The shape in which both hold a site. Throws if there is none.
  RowShape common_shape(Site site) const;
  std::vector<PairedRows> parts(Site site) const;
  // Both matrices carry ACTUAL's row numbers.
  std::pair<Matrix, Matrix> read(Site site, RowShape shape, const PairedRows& rows) const;
};

struct Limits {
  enum class Kind { Exact, Tolerance, Drift, Golden };

  Kind kind = Kind::Exact;
  double relative = 0;  // of each value, or under Drift of a head's or row's length
  double absolute = 0;
  std::vector<double> weights = {};  // of a golden's drift classes

  static Limits general_drift(const Numerics& numerics);
  std::string_view method() const;
};

// One judgement for each chosen site of EXPECTED, in graph order.
std::vector<SiteJudgement> compare(const TracePair& traces, const SiteFilter& filter,
                                   const Limits& limits);

}  // namespace lockstep
