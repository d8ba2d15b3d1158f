#include <gtest/gtest.h>

#include <bit>

#include "engine/avx/backend.hpp"
#include "harness/commands/bisect/sweep.hpp"
#include "harness/commands/verify.hpp"
#include "tests/support/fixtures.hpp"

// Engines whose kernels err in ways that no fault on the command line has.
namespace lockstep {
namespace {

using namespace fixtures;
using ResultChange = std::function<void(const engine::Op&, engine::Rows)>;

class ChangingBackend final : public engine::ForwardingBackend {
 public:
  explicit ChangingBackend(ResultChange change)
      : ForwardingBackend(avx::make_backend({})), change_(std::move(change)) {}

  void run(Site site, const engine::Op& op) override {
    ForwardingBackend::run(site, op);
    std::visit(
        [&](const auto& one) {
          if constexpr (requires { one.out; }) change_(op, one.out);
        },
        op);
  }

 private:
  ResultChange change_;
};

RunSpec changed_by(const ResultChange& change) {
  RunSpec spec;
  spec.factory = [change](const auto& /*options*/) {
    return std::make_unique<ChangingBackend>(change);
  };
  return spec;
}

reports::Verdict in_bf16(float (*to_bf16)(float)) {
  const RunSpec spec = changed_by([&](const engine::Op& /*op*/, engine::Rows out) {
    std::transform(out.data, out.data + out.size(), out.data, to_bf16);
  });
  JudgeOptions options;
  options.precision = Precision::Bf16;
  return verify(awkward_model(), spec, plan_job(some_tokens(40), 0, ""), options, {});
}

TEST(Gain, TruncatingToBf16DrawsAWarningAndRoundingDoesNot) {
  const reports::Verdict truncated = in_bf16(
      [](float value) { return std::bit_cast<float>(std::bit_cast<uint32_t>(value) >> 16 << 16); });
  EXPECT_EQ(truncated.outcome, reports::Outcome::Pass);
  EXPECT_NE(truncated.warnings.at(0).find("truncated to bf16"), std::string::npos);
  EXPECT_TRUE(
      in_bf16([](float value) { return round_to(Precision::Bf16, value); }).warnings.empty());
}

// The steps that the first failure shrinks to.
std::vector<size_t> swept(const ResultChange& change) {
  const Model model = awkward_model();
  JudgeOptions options;
  options.filter = SiteFilter("0", "");
  Sweep sweep(options);
  sweep.run(model, "", changed_by(change), SweepPlan(model, 65));
  return std::move(sweep).finish().bisection.value().steps;
}

TEST(Sweep, FindsAWrongSecondChunkOfKeys) {
  const auto steps = swept([](const engine::Op& op, engine::Rows out) {
    const auto* attention = std::get_if<engine::Attention>(&op);
    if (attention != nullptr && attention->visible.back().end > 48) out.data[out.size() - 1] += 1;
  });
  EXPECT_EQ(steps, std::vector<size_t>{49});
}

}  // namespace
}  // namespace lockstep
