#pragma once

#include <mutex>
#include <optional>

#include "harness/findings/cell.hpp"
#include "harness/findings/detail.hpp"
#include "harness/findings/pattern.hpp"
#include "harness/numerics/noise.hpp"
#include "harness/trace/row_set.hpp"
#include "reference/graph/graph.hpp"
#include "reports/verdict.hpp"

namespace lockstep {

reports::Place place_of(Site site);
Site site_at(const reports::Place& place);

// A finding at `row`, with the fields that the timeline gives.
reports::Finding finding_at(Site site, const Timeline& timeline, size_t row,
                            std::string_view method);

// The least relative error in a sublayer's output at which a site would fail.
struct Sight {
  Site sublayer;
  double least_error = 0;
};

struct SiteJudgement {
  Site site;
  reports::SiteResult result;
  std::optional<reports::Finding> finding;
  size_t finding_row = 0;
  // If no value fails: the row whose errors have the largest RMS. Its ratio is to row_rms_limit.
  std::optional<reports::Finding> largest_rms = {};
  std::optional<Site> span_start = {};  // if it was judged across sites that are missing
  std::vector<GainFit> gains = {};      // by head
  bool has_wrong_gain = false;          // it fails for that alone
  RowSet rows = {};                     // that were compared
  RowSet rows_in_doubt = {};            // that failed, perhaps only by reading a cached token
  double mean_rms = 0;                  // of its rows' errors, in units of the noise
  double least_factor = HUGE_VAL;       // the least relative error in scale that would fail it
  std::vector<Sight> sights = {};
  std::vector<double> lane_ratios = {};  // of a tensor with named axes: the worst along its last
  std::string unknown_op = {};           // that the reference lacks, if it is unjudged for that
  std::string remark = {};               // a sentence on its finding
};

// For a site that was chosen but is not in the trace.
SiteJudgement not_recorded(Site site);

// Sums up the cells of one site.
class Tally {
 public:
  // Under replay, a value's limit is `noises` times its noise.
  Tally(Site site, reference::RowShape shape, const Timeline& timeline,
        double noises = noise_limit);

  struct JudgedRow {
    size_t row = 0;
    std::vector<Cell> cells;  // one for each head
    AttentionLines attention;
  };

  // The slow half of adding a row, which several threads may do at once. Each value may be off by
  // `factor` times its limit.
  JudgedRow judge_row(size_t row, std::span<const double> expected, std::span<const double> actual,
                      std::span<const double> limits, double factor = 1);
  void add_row(const JudgedRow& judged);
  // One cell for each head.
  void add_row(size_t row, std::span<const Cell> cells);
  // Beside cells, for the pictures of attention.
  void add_attention(size_t row, std::span<const double> expected, std::span<const double> actual);
  SiteJudgement finish(std::string_view method);
  // For heads whose values fail only together. Those with a ratio above 1 do.
  void fail_heads(std::span<const double> ratios, SiteJudgement& judgement) const;
  // The worst of each row of the timeline, or 0 if it was not judged.
  std::span<const double> row_ratios() const { return row_ratios_; }

 private:
  struct Failure {
    size_t row = 0;
    size_t head = 0;
    Cell cell;
  };

  reports::Finding describe(const Failure& failure, std::string_view method) const;
  reports::Breakdown by_sequence() const;

  Site site_;
  reference::RowShape shape_;
  const Timeline& timeline_;
  double noises_;
  double total_rms_ = 0;
  std::optional<Failure> first_;
  std::optional<Failure> largest_rms_;
  double largest_rms_ratio_ = 0;
  size_t rows_past_rms_limit_ = 0;
  std::mutex adding_to_pattern_;
  PatternFinder pattern_;
  DetailCollector detail_;
  std::vector<float> sensitivities_;
  std::vector<GainFit> gains_;  // by head
  std::vector<Failure> worst_of_heads_;
  std::vector<bool> wrong_heads_;
  std::vector<size_t> blind_rows_;  // by head
  std::vector<double> row_ratios_;
  RowSet rows_;
  size_t wrong_rows_ = 0;
  bool fails_on_finite_inputs_ = false;
  double worst_ = 0;
};

}  // namespace lockstep
