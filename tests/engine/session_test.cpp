#include "engine/session.hpp"

#include <gtest/gtest.h>

#include <algorithm>

#include "engine/avx/backend.hpp"
#include "engine/avx/kernels.hpp"
#include "engine/model/error.hpp"
#include "tests/support/fixtures.hpp"

namespace lockstep {
namespace {

using namespace fixtures;

struct Watcher final : engine::Observer {
  bool wants(Site /*site*/) const override { return true; }
  void observe(Site site, std::span<const float> values, size_t /*rows*/) override {
    if (seen.empty() || seen.back() != site) seen.push_back(site);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(values.data()) % 64, 0U) << site.path();
  }

  std::vector<Site> seen;
};

// The bits of the logits after each step.
std::vector<uint32_t> logit_bits(const engine::BackendOptions& options,
                                 engine::Observer* observer) {
  const Model model = awkward_model();
  const auto backend = avx::make_backend(options);
  engine::Session session(model, *backend, {200, 140, observer != nullptr});
  std::vector<uint32_t> bits;
  for (const size_t rows : {140, 10, 3, 1, 1}) {
    for (const float logit : session.feed(some_tokens(rows), observer))
      bits.push_back(std::bit_cast<uint32_t>(logit));
  }
  return bits;
}

TEST(Session, RecordingAndThreadsLeaveLogitsBitIdentical) {
  for (const avx::Kernels* kernels : avx::supported_kernels()) {
    for (const Precision precision : {Precision::F32, Precision::Bf16}) {
      const std::string isa(kernels->name);
      const auto plain = logit_bits({precision, 1, isa}, nullptr);
      Watcher watcher;
      EXPECT_EQ(logit_bits({precision, 1, isa}, &watcher), plain) << isa;
      EXPECT_EQ(logit_bits({precision, 3, isa}, nullptr), plain) << isa;
    }
  }
}

TEST(Session, ShowsTheSitesOfTheReferenceInOrder) {
  const Model model = awkward_model();
  const auto backend = avx::make_backend({});
  Watcher watcher;
  engine::Session(model, *backend, {8, 8, true}).feed(some_tokens(5), &watcher);
  std::vector<Site> expected;
  for (const reference::Node& node : reference::build_graph(model)) expected.push_back(node.site);
  EXPECT_TRUE(watcher.seen == expected);
  EXPECT_TRUE(std::is_sorted(expected.begin(), expected.end()));
}

TEST(Session, StaysUsableAfterRefusingAStep) {
  const Model model = awkward_model();
  const auto backend = avx::make_backend({});
  engine::Session session(model, *backend, {6, 4});
  engine::Session untouched(model, *backend, {6, 4});
  Watcher watcher;
  session.feed(some_tokens(3));
  untouched.feed(some_tokens(3));
  EXPECT_THROW(session.feed({}), Error);
  EXPECT_THROW(session.feed(some_tokens(5)), Error);
  EXPECT_THROW(session.feed(some_tokens(4)), Error);
  EXPECT_THROW(session.feed(std::vector{301}), Error);
  EXPECT_THROW(session.feed(std::vector{-1}), Error);
  EXPECT_THROW(session.feed(some_tokens(1), &watcher), Error);
  EXPECT_TRUE(std::ranges::equal(session.feed(some_tokens(3)), untouched.feed(some_tokens(3))));
}

}  // namespace
}  // namespace lockstep
