#include "harness/matching/walk.hpp"

#include <deque>
#include <set>

#include "base/progress.hpp"

namespace lockstep::matching {
namespace {

using reference::Node;

constexpr double far = 2 * rounding_distance;
constexpr size_t most_fruitless_trials = 600;  // bounds the cost of searching a broken dump

struct Value {
  Matrix rows;
  std::vector<Candidate> candidates;  // of its computed values, even once it has a tensor's
};

// A copy shares the values.
struct State {
  std::vector<std::shared_ptr<const Value>> values;  // by node
  Pairs pairs;

  double nearest(size_t node) const {
    return values[node]->candidates.empty() ? 1 : values[node]->candidates.front().distance;
  }
  bool is_taken(const Part& part) const {
    return std::ranges::any_of(pairs, [&](auto& pair) { return pair.second.part.overlaps(part); });
  }
};

class Walk {
 public:
  Walk(const Probe& probe, const reference::Compute& compute, Pairs expected,
       std::optional<size_t> reserved_tensor)
      : probe_(probe),
        graph_(probe.graph),
        compute_(compute),
        expected_(std::move(expected)),
        reserved_(reserved_tensor) {}

  Pairs run() {
    State state{std::vector<std::shared_ptr<const Value>>(graph_.size()), {}};
    const std::vector<size_t> last_readers = reference::last_readers(graph_);
    Progress progress("pairing");
    // The logits are known by other means.
    for (begin_ = 0; begin_ + 1 < graph_.size(); begin_ = end_) {
      progress.update(static_cast<double>(begin_) / static_cast<double>(graph_.size()));
      end_ = end_of_layer(begin_);
      horizon_ = end_of_layer(end_);
      for (size_t node = begin_; node < horizon_; ++node) {
        compute_cached_rows(node);
        state.values[node] = computed(state, node);
      }
      State paired = pair_layer(state);
      while (find_by_readers(paired)) paired = pair_layer(state);
      state = std::move(paired);
      note_nearest_nodes(state, end_, nearest_so_far_);
      for (size_t node = 0; node < end_; ++node) {
        if (last_readers[node] >= end_) continue;
        state.values[node] = nullptr;
        cached_.erase(node);
      }
    }
    return state.pairs;
  }

 private:
  size_t end_of_layer(size_t first) const {
    size_t end = first;
    while (end + 1 < graph_.size() && graph_[end].site.layer == graph_[first].site.layer) ++end;
    return end;
  }

  // Those before the probe's, which the trace does not hold.
  void compute_cached_rows(size_t index) {
    const Node& node = graph_[index];
    if (probe_.rows.begin == 0 || cached_.contains(index)) return;
    reference::Call call{probe_.trace.timeline, {0, probe_.rows.begin}, {}, compute_};
    for (const size_t input : node.inputs) call.inputs.push_back(&cached_.at(input));
    cached_[index] = reference::unknown_op(node.op).empty()
                         ? reference::evaluate(node.op, call)
                         : Matrix(call.rows, node.type.row(call.timeline.longest()).cols());
  }

  std::shared_ptr<const Value> computed(const State& state, size_t index) const {
    throw_if_interrupted();
    const Node& node = graph_[index];
    if (auto recorded = probe_.recorded(index)) return std::make_shared<Value>(*recorded);
    Value value{{probe_.rows, node.type.row(probe_.trace.timeline.longest()).cols()}, {}};
    if (reference::unknown_op(node.op).empty()) {
      reference::Call call{probe_.trace.timeline, probe_.rows, {}, compute_};
      std::deque<Matrix> histories;
      for (const size_t input : node.inputs) {
        const Matrix* rows = &state.values[input]->rows;
        if (!cached_.empty() && reference::reads_other_rows(node.op, call.inputs.size())) {
          histories.emplace_back(cached_.at(input)).append(*rows);
          rows = &histories.back();
        }
        call.inputs.push_back(rows);
      }
      value.rows = reference::evaluate(node.op, call);
      value.candidates = probe_.candidates(index, value.rows);
    }
    return std::make_shared<Value>(std::move(value));
  }

  void adopt(State& state, size_t node, const Candidate& candidate) const {
    state.pairs[node] = candidate;
    state.values[node] = std::make_shared<Value>(probe_.values_of(node, candidate.part),
                                                 state.values[node]->candidates);
  }

  // Computes again what follows from a node, as far as the nodes that have tensors. Returns those
  // that it went through.
  std::set<size_t> recompute_after(State& state, size_t first) const {
    std::set<size_t> reached;
    const auto has_changed = [&](size_t input) {
      return input == first || (reached.contains(input) && !state.pairs.contains(input));
    };
    for (size_t node = first + 1; node < horizon_; ++node) {
      if (std::ranges::none_of(graph_[node].inputs, has_changed)) continue;
      state.values[node] = computed(state, node);
      reached.insert(node);
      if (state.pairs.contains(node)) adopt(state, node, state.pairs[node]);
    }
    return reached;
  }

  // A node has a claim on its nearest tensor, and on any copy of that.
  void note_nearest_nodes(const State& state, size_t end, std::map<Part, double>& nearest) const {
    for (size_t node = begin_; node < end; ++node) {
      for (const auto& [part, distance] : state.values[node]->candidates) {
        if (distance > std::max(rounding_distance, state.nearest(node))) break;
        double& least = nearest.try_emplace(part, distance).first->second;
        least = std::min(least, distance);
      }
    }
  }

  bool may_pair(const State& state, size_t index) const {
    const Node& node = graph_[index];
    return node.is_site && !probe_.trace.sites.contains(node.site) &&
           (!node.order_of || state.pairs.contains(*node.order_of) ||
            probe_.trace.sites.contains(graph_[*node.order_of].site));
  }

  bool is_free(const State& state, const Part& part) const {
    const auto has_it = [&](const auto& pair) { return pair.second.part.overlaps(part); };
    return part.tensor != reserved_ && !state.is_taken(part) &&
           std::ranges::none_of(expected_, has_it);
  }

  // Cached rows have drifted from the reference's, which hides a small step such as a sink's share.
  // If the tensor goes to the later node, that step is judged either way.
  bool may_be_a_later_node(const State& state, size_t node, const Candidate& own) const {
    constexpr double about_as_near = 1.5;
    const auto is_a_rival = [&](const Candidate& other) {
      return other.part == own.part && other.distance <= about_as_near * own.distance;
    };
    for (size_t later = node + 1; !cached_.empty() && later < end_; ++later) {
      const Value& value = *state.values[later];
      if (std::ranges::count(graph_[later].inputs, node) > 0 && may_pair(state, later) &&
          value.rows.values != state.values[node]->rows.values &&
          std::ranges::any_of(value.candidates, is_a_rival))
        return true;
    }
    return false;
  }

  std::optional<Candidate> partner_of(const State& state, size_t node) const {
    const Value& value = *state.values[node];
    if (const auto known = expected_.find(node); known != expected_.end())
      return Candidate{known->second.part, probe_.distance(node, value.rows, known->second.part)};
    // A node that only passes values on, as a factor of 1 does too, shares their tensor.
    const std::vector<size_t>& inputs = graph_[node].inputs;
    const bool passes_on =
        reference::is_exact(graph_[node].op) ||
        (inputs.size() == 1 && state.values[inputs[0]]->rows.values == value.rows.values);
    const bool shares = passes_on && state.nearest(node) <= usual_distance(state.pairs);
    const auto best = std::ranges::find_if(value.candidates, [&](const Candidate& one) {
      return is_free(state, one.part) && (!shares || one.distance == state.nearest(node));
    });
    if (best == value.candidates.end())
      return shares ? std::optional(value.candidates.front()) : std::nullopt;
    if (may_be_a_later_node(state, node, *best)) return std::nullopt;
    std::map<Part, double> nearest;
    note_nearest_nodes(state, horizon_, nearest);
    constexpr double tie = 0.99;  // two nodes may have the same values but for rounding
    const auto earlier = nearest_so_far_.find(best->part);
    const double least = std::min(nearest.contains(best->part) ? nearest[best->part] : 1,
                                  earlier != nearest_so_far_.end() ? earlier->second : 1);
    return least >= tie * best->distance ? std::optional(*best) : std::nullopt;
  }

  // A tensor that only resembles a node, such as a product before its bias, is not what the engine
  // went on with. What follows then agrees better without it.
  bool is_scratch(const State& without, State with, size_t node,
                  const std::set<size_t>& readers) const {
    constexpr double clearly = 3;
    const auto was_better = [&](size_t reader, double than) {
      return without.nearest(reader) < std::min(rounding_distance, than / clearly);
    };
    // Nothing reads scores and probabilities, so the attention after them speaks for them.
    if (graph_[node].type.has(reference::AxisMark::Key)) {
      size_t next = node;
      while (next + 1 < horizon_ && graph_[next].type.has(reference::AxisMark::Key)) ++next;
      return with.pairs.at(node).distance > rounding_distance &&
             (without.nearest(next) == 1 || was_better(next, rounding_distance));
    }
    const auto first_harmed = [&] {
      return std::ranges::find_if(readers, [&](size_t reader) {
        return reference::kind_of(graph_[reader].op) != reference::OpKind::Choice &&
               with.nearest(reader) > usual_distance(without.pairs) &&
               was_better(reader, with.nearest(reader));
      });
    };
    const auto witness = first_harmed();
    if (witness == readers.end()) return false;
    // It may be right only together with others, as Q is with K if both are turned too far.
    for (size_t other = node + 1; other < *witness; ++other) {
      if (const auto partner = may_pair(with, other) ? partner_of(with, other) : std::nullopt) {
        adopt(with, other, *partner);
        recompute_after(with, other);
      }
    }
    return first_harmed() != readers.end();
  }

  // How far the engine's rounding has put tensors from their nodes so far.
  static double usual_distance(const Pairs& pairs) {
    constexpr double of_f32 = 1e-5;
    std::vector<double> distances{0};
    for (const auto& [node, pair] : pairs) distances.push_back(pair.distance);
    std::ranges::sort(distances);
    return std::clamp(4 * distances[(distances.size() - 1) * 3 / 4], of_f32, rounding_distance / 2);
  }

  State pair_layer(State state) const {
    for (size_t node = begin_; node < end_; ++node) {
      const auto partner = may_pair(state, node) ? partner_of(state, node) : std::nullopt;
      if (!partner) continue;
      State next = state;
      adopt(next, node, *partner);
      // Values that hardly differ would change nothing after them.
      if (has_moved(state.values[node]->rows, next.values[node]->rows,
                    usual_distance(state.pairs))) {
        const std::set<size_t> readers = recompute_after(next, node);
        if (!found_by_readers_.contains(node) && is_scratch(state, next, node, readers)) continue;
      }
      state = std::move(next);
    }
    return state;
  }

  static bool has_moved(const Matrix& before, const Matrix& after, double relative) {
    for (size_t row = before.rows.begin; row < before.rows.end; ++row) {
      double moved = 0;
      for (size_t i = 0; i < before.cols; ++i) moved += std::pow(after[row][i] - before[row][i], 2);
      if (!(moved <= relative * relative * reference::dot(before[row], before[row]))) return true;
    }
    return false;
  }

  // The unpaired sites from which a far pair is computed. If the layer's result is missing,
  // though it should be there or the trail is lost, also those behind that.
  std::set<size_t> suspects(const State& state) const {
    std::set<size_t> behind;
    for (size_t node = begin_; node < end_; ++node) {
      if (state.pairs.contains(node) && state.pairs.at(node).distance > far) behind.insert(node);
    }
    bool is_lost = true;
    for (size_t node = end_; node < horizon_; ++node)
      is_lost = is_lost && state.nearest(node) > far;
    const bool is_usually_recorded =
        begin_ > 0 && state.pairs.contains(begin_ - 1) && graph_[begin_].site.layer != no_layer;
    if ((is_lost || is_usually_recorded) && !state.pairs.contains(end_ - 1) &&
        !probe_.recorded(end_ - 1))
      behind.insert(end_ - 1);
    for (auto node = behind.rbegin(); node != behind.rend(); ++node) {
      for (const size_t input : graph_[*node].inputs) {
        if (input >= begin_ && !state.pairs.contains(input) && !probe_.recorded(input))
          behind.insert(input);
      }
    }
    std::erase_if(behind, [&](size_t node) {
      return state.pairs.contains(node) || !may_pair(state, node) || expected_.contains(node);
    });
    return behind;
  }

  // The free parts of a node's size. Where the engine's order is known, only the next few.
  std::vector<Part> parts_to_try(const State& state, size_t node) const {
    constexpr size_t next_few = 12;
    size_t latest = 0;
    for (const auto& [paired, pair] : state.pairs) {
      if (paired < begin_) latest = std::max(latest, pair.part.tensor);
    }
    std::vector<Part> parts = probe_.parts_for(node);
    std::erase_if(parts, [&](const Part& part) {
      const bool is_whole = part.width == probe_.trace.loose[part.tensor].stored.shape.cols();
      const bool is_of_fused = state.is_taken({part.tensor, 0, SIZE_MAX});
      return !is_free(state, part) || !(is_whole || is_of_fused) ||
             (probe_.trace.is_loose_in_order && part.tensor < latest);
    });
    if (probe_.trace.is_loose_in_order && parts.size() > next_few) parts.resize(next_few);
    return parts;
  }

  // A tensor that a fault has made into garbage is near no node. It shows by this: with it, what
  // follows agrees again. Returns whether one was found.
  bool find_by_readers(const State& state) {
    struct Found {
      size_t mended = 0;
      double nearest = 1;
      size_t node = 0;
      Part part = {};
    } best;
    size_t trials = 0;
    for (const size_t node : suspects(state)) {
      for (const Part& part : parts_to_try(state, node)) {
        if (fruitless_trials_ + trials++ >= most_fruitless_trials) break;
        State trial = state;
        adopt(trial, node, {part});
        Found found{.node = node, .part = part};
        for (const size_t reader : recompute_after(trial, node)) {
          if (!is_mended(state, trial, reader)) continue;
          ++found.mended;
          found.nearest = std::min(found.nearest, trial.nearest(reader));
        }
        if (std::pair(found.mended, -found.nearest) > std::pair(best.mended, -best.nearest))
          best = found;
      }
      if (best.nearest <= usual_distance(state.pairs)) break;
    }
    if (best.mended == 0) {
      fruitless_trials_ += trials;
      return false;
    }
    expected_[best.node] = {best.part};
    found_by_readers_.insert(best.node);
    return true;
  }

  bool is_mended(const State& before, const State& after, size_t node) const {
    if (before.nearest(node) <= far && !before.pairs.contains(node)) return false;
    if (after.nearest(node) > rounding_distance / 2 || reference::is_exact(graph_[node].op))
      return false;
    const Part part = after.values[node]->candidates.front().part;
    const auto own = before.pairs.find(node);
    return own == before.pairs.end() ? !after.is_taken(part)
                                     : own->second.distance > far && own->second.part == part;
  }

  const Probe& probe_;
  const reference::Graph& graph_;
  const reference::Compute& compute_;
  Pairs expected_;
  std::optional<size_t> reserved_;
  // The nodes that are being paired are [begin_, end_). Those up to the horizon are computed too,
  // so that their tensors are not taken for these.
  size_t begin_ = 0;
  size_t end_ = 0;
  size_t horizon_ = 0;
  std::map<Part, double> nearest_so_far_;  // to any node before begin_
  std::map<size_t, Matrix> cached_;        // by node
  std::set<size_t> found_by_readers_;
  size_t fruitless_trials_ = 0;
};

}  // namespace

Pairs walk(const Probe& probe, const reference::Compute& compute, const Pairs& expected,
           std::optional<size_t> reserved_tensor) {
  return Walk(probe, compute, expected, reserved_tensor).run();
}

}  // namespace lockstep::matching
