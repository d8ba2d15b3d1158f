// The noise of programs, from that of their primitives.

#include "harness/numerics/ensemble.hpp"
#include "harness/numerics/step_noise.hpp"

namespace lockstep::noise {
namespace {

using namespace reference;

double result_roundoff(const Program& program, const Subject& subject) {
  return program.buffers[0].dtype == Dtype::F32 ? e : subject.u;
}

}  // namespace

void predict(const RowProgram& op, const Subject& subject, Matrix& noise) {
  const double u = result_roundoff(*op.bound.program, subject);
  const Matrix planes = op.run(subject.call, Variances(*op.bound.program, subject));
  subject.call.compute.for_each(noise.rows, [&](size_t row) {
    const double* variances = &planes[row][noise.cols];
    const double* y = subject.y[row].data();
    double* own = noise[row].data();
    for (size_t i = 0, cols = noise.cols; i < cols; ++i)
      own[i] = std::sqrt(std::max(variances[i], square(u * y[i])));
  });
}

void predict(const SequenceProgram& op, const Subject& subject, Matrix& noise) {
  const double u = result_roundoff(*op.bound.program, subject);
  Ensemble runs{subject.y, std::vector<Matrix>(usual_noisy_runs)};
  Compute compute = subject.call.compute;
  const Variances variances(*op.bound.program, subject);
  compute.threads = std::min(compute.threads, Machine(op.bound, variances).runs_that_fit());
  compute.for_each({0, usual_noisy_runs}, [&](size_t run) {
    runs.noisy[run] = op.run(subject.call, NoisyRun(*op.bound.program, subject, run));
  });
  noise = runs.pooled_variance(noise.cols);
  for (size_t i = 0; i < noise.values.size(); ++i)
    noise.values[i] =
        std::sqrt(NoisyRun::to_noise * noise.values[i] + square(u * subject.y.values[i]));
  if (!OtherChoices::can_differ(*op.bound.program)) return;
  OtherChoices::allow_for(op.run(subject.call, OtherChoices(*op.bound.program, subject)), subject.y,
                          noise.cols, noise);
}

// These give integers, or compute nothing.
void predict(const InputTensor& /*op*/, const Subject& /*subject*/, Matrix& /*noise*/) {}
void predict(const Given& /*op*/, const Subject& /*subject*/, Matrix& /*noise*/) {}
void predict(const Choose& /*op*/, const Subject& /*subject*/, Matrix& /*noise*/) {}
void predict(const Unknown& /*op*/, const Subject& /*subject*/, Matrix& /*noise*/) {}

}  // namespace lockstep::noise
