#pragma once

#include "harness/replay/recomputer.hpp"

namespace lockstep {

// A small change to the reference, by a share of something's size.
struct Nudge {
  std::string_view what = {};         // completes "an error in ..."
  std::optional<size_t> scaled = {};  // the node whose values it scales
  // Or it changes each op that it applies to, and says whether it did.
  bool (*change)(reference::Op& op, double factor) = nullptr;
};

// How the end of a span would move under each of some nudges. They are carried along with a replay,
// through the nodes that it computes, but only for a window of the rows and without any rounding.
class Responses {
 public:
  using Windows = std::map<std::string, RowRange>;  // by stream

  Responses(const ReplayPlan& plan, const Recomputer& recomputer, Windows windows,
            std::vector<Nudge> of_interest);

  // After the recomputer has got these rows of a node.
  void carry(size_t index, RowRange rows);
  void release(size_t index) { runs_.erase(index); }

  // Calls use(nudge, slope) for each one that reaches a node, with the change in its values for a
  // nudge of 1, to first order.
  using Use = std::function<void(const Nudge&, const Matrix& slope)>;
  void for_each_slope(size_t index, RowRange rows, const Use& use) const;

  RowRange window_of(size_t index) const;

 private:
  static constexpr size_t plain = SIZE_MAX;
  using Runs = std::map<size_t, Matrix>;  // by nudge, and `plain`

  std::vector<size_t> reaching(size_t index) const;
  Matrix input_under(size_t index, size_t input, RowRange rows, size_t nudge) const;
  Runs evaluate(size_t index, RowRange rows, std::span<const size_t> nudges) const;

  const ReplayPlan& plan_;
  const Recomputer& recomputer_;
  Windows windows_;
  std::vector<Nudge> nudges_;
  std::map<size_t, Runs> runs_;  // by node
};

}  // namespace lockstep
