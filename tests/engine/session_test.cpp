#include "engine/session.hpp"

#include <gtest/gtest.h>

#include <algorithm>

#include "base/error.hpp"
#include "engine/avx/backend.hpp"
#include "engine/avx/kernels.hpp"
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

using Ids = std::vector<int32_t>;

template <typename Call>
void expect_refusal(const Call& call, std::string_view cause) {
  try {
    call();
    ADD_FAILURE() << "not refused: " << cause;
  } catch (const Error& error) {
    EXPECT_NE(std::string_view(error.what()).find(cause), std::string_view::npos) << error.what();
  }
}

TEST(Session, NamesWhatItRefusesAndStaysUsable) {
  const Model model = awkward_model();
  const auto backend = avx::make_backend({});
  const engine::SessionLimits limits{.context = 6, .step_rows = 2, .sequences = 2};
  engine::Session session(model, *backend, limits);
  engine::Session untouched(model, *backend, limits);
  expect_refusal([&] { session.logits(0); }, "no logits");
  session.feed(some_tokens(3));
  untouched.feed(some_tokens(3));

  Watcher watcher;
  const Ids two = {7, 8};
  expect_refusal([&] { session.feed(some_tokens(0)); }, "empty");
  expect_refusal([&] { session.feed(some_tokens(4)); }, "sequence 0 is full at 6");
  expect_refusal([&] { session.feed(Ids{1, 301}); }, "outside the vocabulary");
  expect_refusal(
      [&] {
        session.feed({two, {}, Ids{3, 5}});
      },
      "position 5, but sequence 0 continues at 4");
  expect_refusal(
      [&] {
        session.feed({two, {}, Ids{2, 3}});
      },
      "position 2, but sequence 0 continues at 3");
  expect_refusal([&] { session.feed({two, Ids{0, 2}}); }, "no sequence 2");
  expect_refusal([&] { session.feed({two, Ids{-1, 0}}); }, "no sequence -1");
  expect_refusal([&] { session.feed({two, Ids{0}}); }, "2 tokens but 1");
  expect_refusal([&] { session.feed(two, &watcher); }, "no room");
  expect_refusal([&] { session.logits(1); }, "no logits");
  expect_refusal([&] { session.rollback(0, 4); }, "cannot go back to 4");
  EXPECT_TRUE(std::ranges::equal(session.logits(0), untouched.logits(0)));
  EXPECT_TRUE(std::ranges::equal(session.feed(some_tokens(3)), untouched.feed(some_tokens(3))));

  session.rollback(0, 5);
  expect_refusal([&] { session.logits(0); }, "no logits");
  session.feed({two, Ids{0, 1}, Ids{5, 0}});
  EXPECT_EQ(session.length(0), 6U);
  EXPECT_EQ(session.length(1), 1U);
}

TEST(Session, SplitsALongBatchAsACallerWould) {
  const Model model = awkward_model();
  const auto backend = avx::make_backend({});
  const std::vector<Token> tokens = some_tokens(21);
  engine::Session split(model, *backend, {21, 8});
  engine::Session by_hand(model, *backend, {21, 21});
  by_hand.feed(std::span(tokens).first(8));
  by_hand.feed(std::span(tokens).subspan(8, 8));
  EXPECT_TRUE(std::ranges::equal(split.feed(tokens), by_hand.feed(std::span(tokens).last(5))));
}

TEST(Session, GivesEachSequenceItsOwnLogits) {
  const Model model = awkward_model();
  const auto backend = avx::make_backend({});
  engine::Session both(model, *backend, {.context = 4, .step_rows = 3, .sequences = 2});
  both.feed({Ids{5, 9, 6, 10, 11}, Ids{1, 0, 1, 0, 0}});
  for (const auto& [sequence, tokens] : {std::pair{0, Ids{9, 10, 11}}, {1, Ids{5, 6}}}) {
    engine::Session alone(model, *backend, {4, 3});
    EXPECT_TRUE(std::ranges::equal(both.logits(sequence), alone.feed(tokens))) << sequence;
  }
}

}  // namespace
}  // namespace lockstep
