#pragma once

#include "harness/judge/options.hpp"
#include "harness/models/any_model.hpp"
#include "harness/run/runner.hpp"

// Kernels go wrong at the edges of their tiles, so this runs a backend at many sizes.
namespace lockstep {

struct SweepPlan {
  // With no `max_tokens`, up to the default or the model's context, and further for its window.
  SweepPlan(const AnyModel& model, std::optional<size_t> max_tokens);

  // A session in which every job fits.
  engine::SessionLimits limits(const RunSpec& spec) const;

  std::vector<size_t> sizes;  // each is the size of a step, and a context length, in some job
  std::vector<Job> jobs;      // the shortest first
  std::vector<std::string> notes;
};

// Seeded models of odd widths and head groupings, as arguments of make-model.
std::span<const std::string_view> sweep_recipes();

class Sweep {
 public:
  explicit Sweep(JudgeOptions options) : options_(std::move(options)) {}

  // Judges every job, and shrinks the first of all that diverges.
  void run(const AnyModel& model, const std::string& name, RunSpec spec, const SweepPlan& plan);
  void add_note(std::string note) { notes_.insert(std::move(note)); }
  reports::Verdict finish() &&;

 private:
  JudgeOptions options_;
  reports::Sweep sweep_;
  reports::Verdict shown_;
  std::set<std::string> notes_;
  std::set<std::string> warnings_;
};

}  // namespace lockstep
