#include <gtest/gtest.h>

#include "engine/avx/backend.hpp"
#include "engine/session.hpp"
#include "harness/capture/lockstep_dump.h"
#include "harness/commands/check.hpp"
#include "harness/run/open_trace.hpp"
#include "tests/support/fixtures.hpp"

namespace lockstep {
namespace {

using namespace fixtures;

// Instruments our own engine as a user would theirs.
struct Dumper final : engine::Observer {
  bool wants(Site /*site*/) const override { return true; }

  void observe(Site site, std::span<const float> values, size_t rows) override {
    const std::string name(site.name.text());
    const size_t cols = values.size() / rows;
    std::vector<uint16_t> bits(values.size());
    std::ranges::transform(values, bits.begin(),
                           precision == Precision::F16 ? to_f16_bits : to_bf16_bits);
    const auto write_bits = precision == Precision::F16 ? lockstep_dump_f16 : lockstep_dump_bf16;
    // Logits come in parts, and the last part, the last row, replaces the others.
    EXPECT_EQ(precision == Precision::F32
                  ? lockstep_dump_f32(&dump, site.layer, name.c_str(), values.data(), rows, cols)
                  : write_bits(&dump, site.layer, name.c_str(), bits.data(), rows, cols),
              0);
  }

  lockstep_dump dump{};
  Precision precision = Precision::F32;
};

TEST(CaptureHeader, WritesAFolderThatPasses) {
  const Model model = awkward_model();
  for (const Precision precision : {Precision::F32, Precision::F16, Precision::Bf16}) {
    const ScratchFolder scratch;
    const auto backend = avx::make_backend({precision});
    engine::Session session(model, *backend, {16, 16, true});
    Dumper dumper;
    dumper.precision = precision;
    ASSERT_EQ(lockstep_dump_open(&dumper.dump, (scratch.path() / "dump").c_str()), 0);
    for (const size_t rows : {9, 6, 1}) {
      ASSERT_EQ(lockstep_dump_step(&dumper.dump, some_tokens(rows).data(), rows), 0);
      session.feed(some_tokens(rows), &dumper);
    }
    const auto verdict = check(*open_trace(scratch.path() / "dump", model), model, {});
    EXPECT_EQ(verdict.outcome, reports::Outcome::Pass);
    EXPECT_EQ(verdict.judged(), 2U * 17 + 3);
    EXPECT_EQ(verdict.numerics.value().precision, info(precision).name);
  }
}

TEST(CaptureHeader, DoesNothingWithoutAFolderAndNeverMixesTwoRuns) {
  const ScratchFolder scratch;
  const int32_t token = 1;
  const float value = 1;
  lockstep_dump dump;
  EXPECT_EQ(lockstep_dump_open(&dump, nullptr), 0);
  EXPECT_EQ(lockstep_dump_step(&dump, &token, 1), 0);
  for (const int status : {0, -1}) {
    EXPECT_EQ(lockstep_dump_open(&dump, scratch.path().c_str()), 0);
    EXPECT_EQ(lockstep_dump_step(&dump, &token, 1), status);
  }
  lockstep_dump_f32(&dump, -1, "embed", &value, 1, 1);
  EXPECT_FALSE(std::filesystem::exists(scratch.path() / "step0/embed.npy"));
}

}  // namespace
}  // namespace lockstep
