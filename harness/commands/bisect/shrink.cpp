#include "harness/commands/bisect/shrink.hpp"

#include <algorithm>
#include <bit>
#include <set>
#include <utility>

namespace lockstep {
namespace {

// Each row that stays keeps its step.
Job without(Job job, RowRange rows) {
  job.tokens.erase(job.tokens.begin() + static_cast<ptrdiff_t>(rows.begin),
                   job.tokens.begin() + static_cast<ptrdiff_t>(rows.end));
  size_t begin = 0;
  for (size_t& size : job.steps) {
    const size_t end = begin + size;
    size -= std::clamp(rows.end, begin, end) - std::clamp(rows.begin, begin, end);
    begin = end;
  }
  std::erase(job.steps, 0);
  return job;
}

Job joined(Job job, RowRange steps) {
  for (size_t step = steps.begin + 1; step < steps.end; ++step)
    job.steps[steps.begin] += std::exchange(job.steps[step], 0);
  std::erase(job.steps, 0);
  return job;
}

class Shrinker {
 public:
  Shrinker(Job job, const std::function<bool(const Job&)>& fails)
      : job_(std::move(job)), fails_(fails) {}

  Job run(size_t useful) {
    if (useful < job_.rows()) adopt(without(job_, {useful, job_.rows()}));
    for (bool changed = true; changed;) {
      changed = join_steps();
      changed = remove_tokens() || changed;
    }
    return job_;
  }

  Job run_on_steps(size_t useful) {
    size_t end = 0;
    for (size_t step = 0; end < useful && step < job_.steps.size(); ++step) end += job_.steps[step];
    if (end < job_.rows()) adopt(without(job_, {end, job_.rows()}));
    adopt(joined(job_, {0, job_.steps.size()}));
    if (job_.steps.size() > 2) adopt(joined(job_, {0, job_.steps.size() - 1}));
    for (size_t step = 0, begin = 0; step < job_.steps.size();) {
      if (adopt(without(job_, {begin, begin + job_.steps[step]}))) continue;
      for (size_t cut = std::bit_floor(job_.steps[step]); cut > 0; cut /= 2) {
        if (cut < job_.steps[step])
          adopt(without(job_, {begin + job_.steps[step] - cut, begin + job_.steps[step]}));
      }
      begin += job_.steps[step++];
    }
    return job_;
  }

 private:
  bool adopt(const Job& smaller) {
    if (smaller.tokens.empty() || !tried_.emplace(smaller.tokens, smaller.steps).second ||
        !fails_(smaller))
      return false;
    job_ = smaller;
    return true;
  }

  // Delta debugging: ever shorter stretches, from the end, down to single tokens.
  bool remove_tokens() {
    const size_t before = job_.rows();
    for (size_t size = (before + 1) / 2; size > 0; size /= 2) {
      for (size_t end = job_.rows(); end > 0; end -= std::min(size, end))
        adopt(without(job_, {end - std::min(size, end), end}));
    }
    return job_.rows() < before;
  }

  bool join_steps() {
    const size_t before = job_.steps.size();
    for (size_t size = before; size > 1; size = (size + 1) / 2) {
      for (size_t first = 0; first + size <= job_.steps.size();)
        first += adopt(joined(job_, {first, first + size})) ? 0 : size - 1;
    }
    return job_.steps.size() < before;
  }

  Job job_;
  const std::function<bool(const Job&)>& fails_;
  std::set<std::pair<std::vector<Token>, std::vector<size_t>>> tried_;
};

}  // namespace

Job shrink(Job job, size_t useful, const std::function<bool(const Job&)>& fails) {
  return Shrinker(std::move(job), fails).run(useful);
}

Job shrink_steps(Job job, size_t useful, const std::function<bool(const Job&)>& fails) {
  return Shrinker(std::move(job), fails).run_on_steps(useful);
}

}  // namespace lockstep
