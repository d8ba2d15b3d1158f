#pragma once

#include "harness/judge/options.hpp"
#include "harness/models/any_model.hpp"

// What the commands take from a model's files for the judge.
namespace lockstep {

// Throws, naming the difference, if the trace says that it is of another model.
void require_made_by(const Trace& trace, const AnyModel& model);

// Scalar products for a short job and cuBLAS or else OpenBLAS for a long one, unless the user
// chose.
reference::Compute compute_for(const JudgeOptions& options, const AnyModel& model, size_t rows);

// Long enough for the trace. Empty if the model is known only from a golden.
reference::Graph graph_of(const AnyModel& model, const Trace& trace);

// Gives the verdict the model's path and, if it diverges, the text of its tokens.
void name_model(reports::Verdict& verdict, const AnyModel& model);

reports::Verdict judge_by(const AnyModel& model, const Trace& trace, JudgeOptions options);

// Judges one trace by replay. Its tokens must start with `input`, which may be empty.
reports::Verdict check(const Trace& trace, const AnyModel& model, JudgeOptions options,
                       std::span<const Token> input = {});

}  // namespace lockstep
