#pragma once

#include "harness/replay/plan.hpp"

// Work is counted in nanoseconds of one core, as estimated from the sizes of ops. A clock would
// make a verdict depend on the machine and its load.
namespace lockstep {

// Of evaluating some rows of a node once, without noise. `cols` may be fewer than a product has.
double work_of(const ReplayPlan& plan, size_t node, RowRange rows, size_t cols);
// How many times that it costs to work out the noise as well.
double noisy_work_factor(const ReplayPlan& plan, size_t node);

class Budget {
 public:
  // For all the searches of one check, which has judged this many rows over all its sites.
  Budget(const ReplayPlan& plan, size_t judged_rows);

  // What the share spends, this one does too.
  Budget share(double fraction) { return {fraction * left_, this}; }
  double left() const { return left_; }
  void spend(double work);
  bool spend_if_left(double work);

 private:
  Budget(double left, Budget* whole) : left_(left), whole_(whole) {}

  double left_ = 0;
  Budget* whole_ = nullptr;
};

}  // namespace lockstep
