#pragma once

#include "harness/replies/residuals.hpp"
#include "reports/verdict.hpp"

// The tests that replies must pass. docs/method.md explains them and their limits.
namespace lockstep::replies {

// The errors of some rows, taken together.
struct Pool {
  void add(std::span<const double> errors);
  double rms() const { return std::sqrt(squares / static_cast<double>(rows)); }
  // If it is one of `alike` such pools, any of which could fail by chance.
  double limit(size_t alike = 1) const;

  size_t rows = 0;
  double squares = 0;
  double evidence = 0;  // as so many rows with a list of the likeliest tokens
};

// A reply that is kept for the search for a cause.
struct Witness {
  Reply reply;
  double ratio = 0;                  // of its worst test
  std::optional<size_t> wrong_from;  // in its output
};

// Sums up any number of replies in a fixed amount of memory.
class Scorecard {
 public:
  // For this many replies and output tokens in all. Each batch must have been run under the
  // `directions` too, which are small steps towards likely faults.
  Scorecard(size_t replies, size_t tokens, std::span<const Hypothesis> directions = {});
  // For one batch alone.
  explicit Scorecard(const Residuals& residuals);

  void add(const Residuals& residuals);

  const Pool& whole() const { return whole_; }
  std::vector<reports::ReplyTest> tests() const;
  // The worst test's error over its limit.
  double ratio() const;
  // If it fails. If only a direction does, that fault is its candidate.
  std::optional<reports::Finding> finding() const;
  reports::LogitDrift drift() const;
  double kl_of_noise() const { return kl_of_noise_ / static_cast<double>(whole_.rows); }
  // A few of the worst replies, and the shortest.
  const std::vector<Witness>& witnesses() const { return witnesses_; }

 private:
  struct Group {
    std::string by;
    std::string name;
    Pool pool = {};
    std::optional<int32_t> wrong_from = {};
    int32_t first_position = INT32_MAX;
  };

  // The least-squares fit of the errors to the change that a hypothesis makes.
  struct Direction {
    void add(std::span<const double> errors, std::span<const double> errors_under_it);
    reports::ReplyTest test(size_t rows) const;

    std::string name;
    double along = 0;
    double length = 0;
    std::array<double, 3> moments = {};  // of those two by row, which give the fit's own error
  };

  Group& group(const std::string& by, const std::string& name);
  void add_reply(const Residuals& residuals, RowRange places);
  void add_drift(const Residuals& residuals, size_t place);
  void keep(Witness witness);

  size_t replies_;
  size_t tokens_;
  Pool whole_;
  std::vector<Group> groups_;
  std::vector<Direction> directions_;
  reports::ReplyTest worst_row_{"token", ""};
  reports::ReplyTest worst_reply_{"reply", ""};
  // At the earliest position from which a reply is wrong, or else at the worst row.
  reports::Finding shown_;
  bool shows_a_wrong_reply_ = false;
  size_t wrong_rows_ = 0;
  reports::LogitDrift drift_{.knows_top = false};
  double kl_of_noise_ = 0;
  std::vector<Witness> witnesses_;
};

}  // namespace lockstep::replies
