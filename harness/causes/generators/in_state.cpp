// A convolution or a scan that starts a step from a state that is reset, stale or another
// sequence's.

#include <fmt/format.h>

#include "harness/causes/generators/generators.hpp"
#include "harness/causes/generators/key_rule.hpp"
#include "harness/causes/generators/row_moves.hpp"
#include "harness/causes/generators/token_tracking.hpp"
#include "reference/ops/as_program.hpp"

namespace lockstep::generators {
namespace {

using Rows = std::vector<size_t>;

// Which earlier rows a state holds when the step of `first`, its sequence's first row there,
// begins.
struct Past {
  std::string words;
  std::function<Rows(const Timeline& timeline, size_t first)> rows_before;
  bool is_own = true;  // those are its own sequence's, less one stretch
};

Rows right_past(const Timeline& timeline, size_t first) {
  Rows rows = timeline.history(first);
  rows.pop_back();
  return rows;
}

Rows without_last_step(const Timeline& timeline, size_t first) {
  const auto before = timeline.previous(first);
  return before ? right_past(timeline, timeline.step_mates(*before).front()) : Rows();
}

// The state lacks the tokens at these depths, in every step that starts past `from`.
Past without_tokens(std::string words, RowRange lost, size_t from) {
  return {std::move(words), [lost, from](const Timeline& timeline, size_t first) {
            Rows rows = right_past(timeline, first);
            const auto is_lost = [&](size_t row) {
              return timeline.depth(row) >= lost.begin && timeline.depth(row) < lost.end;
            };
            if (timeline.depth(first) >= from) std::erase_if(rows, is_lost);
            return rows;
          }};
}

template <int On>
Rows of_neighbour(const Timeline& timeline, size_t first) {
  const std::vector<int32_t> all = sequences_in_step(timeline, first);
  const ptrdiff_t place = std::ranges::find(all, timeline[first].sequence) - all.begin();
  const int32_t other = all[static_cast<size_t>((place + On + std::ssize(all)) % std::ssize(all))];
  return right_past(timeline,
                    timeline.step_mates(latest_row_of(other, timeline, first).value()).front());
}

// `first` starts the first step that is wrong.
std::vector<Past> pasts_for(const Timeline& timeline, size_t first) {
  const size_t depth = timeline.depth(first);
  const size_t step_before = without_last_step(timeline, first).size();
  const std::string lost = in_words({step_before, std::max(depth, step_before + 1)});
  return {
      without_tokens(fmt::format("is reset before position {}", depth), {0, depth}, depth),
      without_tokens(fmt::format("is stale: it stays as it was before position {}", step_before),
                     {step_before, SIZE_MAX}, depth),
      without_tokens(fmt::format("is stale: position {} did not update it", lost),
                     {step_before, depth}, depth),
      {fmt::format("is reset before each step from position {} on", depth),
       [depth](const Timeline& run, size_t row) {
         return run.depth(row) >= depth ? Rows() : right_past(run, row);
       }},
      {"is stale by one step", without_last_step},
      {"is that of the sequence before", of_neighbour<-1>, false},
      {"is that of the sequence after", of_neighbour<1>, false}};
}

// The depths that a state of its own sequence lacks.
RowRange lost_from(const Past& past, const Timeline& timeline, size_t first) {
  const Rows right = right_past(timeline, first);
  const Rows held = past.rows_before(timeline, first);
  const auto begin = static_cast<size_t>(std::ranges::mismatch(right, held).in1 - right.begin());
  return {begin, begin + right.size() - held.size()};
}

// run(rows of one sequence in one step) gives a matrix that has at least the wanted ones of those.
template <typename Run>
Matrix by_step(const Trial& trial, const Run& run) {
  Matrix result;
  std::set<size_t> done;
  for (size_t row = trial.rows.begin; row < trial.rows.end; ++row) {
    if (done.contains(row)) continue;
    Rows mates = trial.timeline.step_mates(row);
    std::erase_if(mates, [&](size_t mate) { return mate >= trial.rows.end; });
    const Matrix part = run(mates);
    if (result.values.empty()) result = Matrix(trial.rows, part.cols);
    for (size_t i = 0; i < mates.size(); ++i) {
      if (mates[i] >= row)
        std::ranges::copy(part[part.rows.end - mates.size() + i], result[mates[i]].begin());
      done.insert(mates[i]);
    }
  }
  return result;
}

// evaluate(call) for these rows of the trial's inputs, as if they were a whole sequence.
template <typename Evaluate>
auto as_one_sequence(const Trial& trial, Rows rows, const Rows& then, const Evaluate& evaluate) {
  rows.insert(rows.end(), then.begin(), then.end());
  Timeline timeline;
  for (size_t i = 0; i < rows.size(); ++i) timeline.append({.position = static_cast<int32_t>(i)});
  std::deque<Matrix> inputs;
  reference::Call call{
      timeline, {rows.size() - then.size(), rows.size()}, {}, trial.call().compute};
  for (const Matrix* all : trial.inputs) {
    Matrix& own = inputs.emplace_back(RowRange{0, rows.size()}, all->cols);
    for (size_t i = 0; i < rows.size(); ++i) std::ranges::copy((*all)[rows[i]], own[i].begin());
    call.inputs.push_back(&own);
  }
  return evaluate(call);
}

Hypothesis& add_state(Suspect& suspect, std::string_view which, const Past& past,
                      std::function<Matrix(const Trial&)> run) {
  Hypothesis& added = suspect.add("wrong-keys", fmt::format("{} {}", which, past.words),
                                  [run = std::move(run)](Trial& trial) {
                                    trial.instead = [&trial, run] { return run(trial); };
                                  });
  added.runs_once_a_step = true;
  added.keys_of = [past, &timeline = suspect.timeline](size_t row) {
    reports::KeysOfRow keys{timeline[row].sequence, timeline[row].position, {}, {}};
    const Rows mates = timeline.step_mates(row);
    for (const size_t key : past.rows_before(timeline, mates.front()))
      extend(keys.read, timeline[key]);
    for (const size_t key : timeline.history(row)) {
      extend(keys.meant, timeline[key]);
      if (key >= mates.front()) extend(keys.read, timeline[key]);
    }
    return keys;
  };
  return added;
}

void add_whole_state(const Past& past, Suspect& suspect) {
  add_state(suspect, "the state", past, [past](const Trial& trial) {
    return by_step(trial, [&](const Rows& mates) {
      Rows before = past.rows_before(trial.timeline, mates.front());
      // Another sequence's may be longer than the graph serves.
      const size_t room = trial.timeline.longest() - mates.size();
      before.erase(before.begin(),
                   before.end() - static_cast<ptrdiff_t>(std::min(before.size(), room)));
      return as_one_sequence(trial, before, mates,
                             std::bind_front(reference::evaluate, std::cref(trial.op)));
    });
  });
}

// A program may hold several states, such as a convolution's and a scan's. One of them has lost
// some tokens if what those tokens put into it is 0.
void add_one_state(const reference::BoundProgram& bound, size_t step, const Past& past,
                   Suspect& suspect) {
  const std::string which =
      fmt::format("the state that {} feeds", bound.program->steps[step].primitive->name);
  add_state(suspect, which, past, [bound, step, past](const Trial& trial) {
    return by_step(trial, [&](const Rows& mates) {
      const Rows before = right_past(trial.timeline, mates.front());
      const RowRange lost = lost_from(past, trial.timeline, mates.front());
      return as_one_sequence(trial, before, mates, [&](const reference::Call& call) {
        return run_without_tokens(bound, call, step, lost);
      });
    });
  }).key->append(std::to_string(step));
}

// What a convolution gave in earlier steps has gone into the scan. So each step's own results are
// worked out from its wrong past, and then put into a run over the right one.
void add_window(const reference::BoundProgram& bound, size_t step, const Past& past,
                Suspect& suspect) {
  const reference::BoundProgram start = steps_up_to(bound, step);
  add_state(suspect, "the convolution's state", past, [=](const Trial& trial) {
    const Timeline& run = trial.timeline;
    std::map<size_t, std::vector<double>> by_row;
    const auto work_out = [&](const Rows& mates) {
      Rows before = past.rows_before(run, mates.front());
      if (by_row.contains(mates.back()) || before == right_past(run, mates.front())) return;
      before.erase(before.begin(),
                   before.end() - static_cast<ptrdiff_t>(std::min(before.size(), widest_window)));
      const ByToken results = as_one_sequence(
          trial, before, mates,
          [&](const reference::Call& call) { return results_of(start, call, step); });
      for (size_t i = 0; i < mates.size(); ++i) by_row[mates[i]] = results.at(before.size() + i);
    };
    return by_step(trial, [&](const Rows& mates) {
      ByToken replaced;
      for (const size_t row : run.history(mates.back())) {
        Rows own = run.step_mates(row);
        std::erase_if(own, [&](size_t mate) { return mate > mates.back(); });
        work_out(own);
        replaced.push_back(by_row.contains(row) ? by_row[row] : std::vector<double>());
      }
      return as_one_sequence(trial, right_past(run, mates.front()), mates,
                             [&](const reference::Call& call) {
                               return run_with_results(bound, call, step, replaced);
                             });
    });
  });
}

}  // namespace

void in_state(Suspect& suspect) {
  const reference::Op& op = suspect.node.op;
  const Timeline& timeline = suspect.timeline;
  if (reference::kind_of(op) != reference::OpKind::Sequence) return;
  const size_t first = timeline.step_mates(suspect.first_wrong_row).front();
  const auto bound = reference::as_program(op, suspect.cols());
  const StateSteps steps = bound ? steps_that_feed_states(*bound) : StateSteps();
  for (const Past& past : pasts_for(timeline, first)) {
    if (past.rows_before(timeline, first) == right_past(timeline, first)) continue;
    for (const size_t step : steps.windows) add_window(*bound, step, past, suspect);
    add_whole_state(past, suspect);
    for (const size_t step : steps.by_token) {
      if (past.is_own) add_one_state(*bound, step, past, suspect);
    }
  }
}

}  // namespace lockstep::generators
