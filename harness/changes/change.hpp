#pragma once

#include "harness/faults/faults.hpp"
#include "reports/verdict.hpp"

// Single changes to one op of a graph, any of which may be what an engine does. They are generated
// from the op, so a model needs no list of its own.
namespace lockstep {

using Suppose = std::function<void(Trial& trial, const Guess& guess, const Clue& clue)>;

struct Change {
  // A general cause, or the listed fault that this is a special case of.
  const Fault* fault = nullptr;
  std::string what;  // in words: "the gain of layers.2.attn_norm"
  Suppose suppose;
  // Changes to several ops that have the same key may be one line of the engine's code.
  std::string key = {};

  Guess guess = {NAN};
  std::optional<double> own = {};   // the model's value, in place of the guess's
  std::vector<double> starts = {};  // if there are any, the value is fitted from them

  // For a change that predicts only more noise: whether the recorded values could come from it.
  std::function<bool(const Matrix& actual, const Matrix& noise)> admits = {};
  std::function<reports::KeysOfRow(size_t row)> keys_of = {};
  // Of a change that was dear to find: the same for an op in a later layer, if it can have it.
  std::function<std::optional<Change>(const Clue& clue)> for_another_op = {};
  // How likely it is beside a change to a whole op. The likelier ones are tried first, and are
  // preferred where several give the same values.
  double odds = 1;
  bool runs_once_a_step = false;  // and so costs that many times the op
  // It rounds by a scheme whose scale is 1, which a coarser type describes more plainly.
  bool is_a_plain_cast = false;
  // It is no fault, and is there only to keep one that resembles it from being named.
  bool is_decoy = false;
};

using Changes = std::vector<Change>;

// An op whose changes are wanted.
struct Suspect {
  const Clue& clue;
  // Whether a node's values can be had for little work.
  std::function<bool(size_t node)> is_at_hand;
  size_t first_wrong_row;
  size_t glanced_row;  // one that is very wrong
  // The squared error that is left in that row under a change, in units of the noise. It is
  // infinite once the search has no time left.
  std::function<double(const Change& change)> misfit_under;
  // For work that a generator does by itself. Returns whether there is time left.
  std::function<bool(double nanoseconds)> charge;

  const reference::Node& node() const { return clue.node; }
  size_t index() const { return static_cast<size_t>(&clue.node - clue.graph.data()); }
  const reference::Node& input(size_t i) const { return clue.graph[clue.node.inputs[i]]; }
  size_t cols() const { return clue.node.type.row(clue.timeline.longest()).cols(); }
  // If so, the clue has its right values.
  bool is_the_failing_site() const { return clue.exact != nullptr; }
};

struct Generator {
  void (*add)(const Suspect& suspect, Changes& changes);
  // It searches for its changes, and so runs only if the others have not settled the matter.
  bool is_dear = false;
};

std::span<const Generator> generators();

namespace changes {

void listed(const Suspect& suspect, Changes& changes);
void in_settings(const Suspect& suspect, Changes& changes);
void in_attention(const Suspect& suspect, Changes& changes);
void in_steps(const Suspect& suspect, Changes& changes);
void in_weights(const Suspect& suspect, Changes& changes);
void in_inputs(const Suspect& suspect, Changes& changes);
void in_result(const Suspect& suspect, Changes& changes);
void in_order(const Suspect& suspect, Changes& changes);
void in_rounding(const Suspect& suspect, Changes& changes);
void in_sums(const Suspect& suspect, Changes& changes);
void in_keys(const Suspect& suspect, Changes& changes);
void in_state(const Suspect& suspect, Changes& changes);
void in_intermediates(const Suspect& suspect, Changes& changes);
void in_hidden_ranges(const Suspect& suspect, Changes& changes);

// "layers.2.attn_norm", or for a value that no trace holds, "an unnamed value in layer 2".
std::string name_of(const reference::Node& node);
// "3" or "3-5"
std::string in_words(RowRange range);
// From which a scalar that the model gives as `own` is fitted.
std::vector<double> starts_around(double own);

Change factor_on(const reference::Node& node);

// Gives change(values) in place of an input, of which it gets only the rows that the op reads.
void change_input(Trial& trial, size_t input, const std::function<void(Matrix&)>& change);
// Gives change(values) in place of the op's result, of which it gets every column.
void change_result(Trial& trial, std::function<void(Matrix&)> change);

}  // namespace changes
}  // namespace lockstep
