#include "harness/commands/invariants.hpp"

#include <gtest/gtest.h>

#include <cmath>

#include "engine/avx/backend.hpp"
#include "tests/support/fixtures.hpp"
#include "tests/support/on_device.hpp"

// Bugs in state that no fault on the command line has, each of which one invariant must catch.
namespace lockstep {
namespace {

using namespace fixtures;
using Bug = std::function<void(engine::Op&, const engine::BackendOptions&)>;
using Names = std::vector<std::string>;

class BuggyBackend final : public engine::ForwardingBackend {
 public:
  BuggyBackend(std::unique_ptr<engine::Backend> inner, const engine::BackendOptions& options,
               Bug bug)
      : ForwardingBackend(std::move(inner)), options_(options), bug_(std::move(bug)) {}

  void run(Site site, const engine::Op& op) override {
    engine::Op changed = op;
    if (site.layer == 1) bug_(changed, options_);
    ForwardingBackend::run(site, changed);
  }

 private:
  engine::BackendOptions options_;
  Bug bug_;
};

class Invariants : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "cuda") {
      SKIP_WITHOUT_A_GPU();
    }
  }

  // Each run gets a copy of `bug`, with whatever state it holds.
  static Names failing(const Bug& bug) {
    RunSpec spec;
    spec.options.threads = 2;
    const auto make = GetParam() == "cuda" ? cuda::make_backend : avx::make_backend;
    spec.factory = [&](const auto& options) {
      return std::make_unique<BuggyBackend>(make(options), options, bug);
    };
    Names names;
    for (const auto& invariant :
         check_invariants(awkward_model(), spec, plan_job(some_tokens(24), 0, ""), {}).invariants) {
      if (!invariant.first) continue;
      names.push_back(invariant.name);
      EXPECT_EQ(invariant.first->place.layer,
                invariant.name == "recording" ? std::nullopt : std::optional(1));
    }
    return names;
  }
};

// Too small for replay to see, so only a bit-exact comparison finds it.
void nudge(engine::Op& op, int times = 1) {
  auto* attention = std::get_if<engine::Attention>(&op);
  for (int i = 0; attention != nullptr && i < times; ++i)
    attention->scale = std::nextafter(attention->scale, 1.0F);
}

TEST_P(Invariants, AllHoldWithoutABug) {
  EXPECT_EQ(failing([](auto&, const auto&) {}), Names{});
}

TEST_P(Invariants, Threads) {
  EXPECT_EQ(failing([](auto& op, const auto& options) { nudge(op, options.threads == 1); }),
            Names{"threads"});
}

TEST_P(Invariants, Recording) {
  EXPECT_EQ(failing([](engine::Op& op, const auto&) {
              const auto* attention = std::get_if<engine::Attention>(&op);
              nudge(op, attention != nullptr && attention->scores.count > 0);
            }),
            Names{"recording"});
}

TEST_P(Invariants, Repeat) {
  bool ever_ran = false;
  EXPECT_EQ(failing([&](engine::Op& op, const auto&) {
              if (std::holds_alternative<engine::Attention>(op) && !std::exchange(ever_ran, true))
                nudge(op);
            }).at(0),
            "repeat");
}

TEST_P(Invariants, Prefill) {
  EXPECT_EQ(failing([](engine::Op& op, const auto&) {
              auto* store = std::get_if<engine::Store>(&op);
              if (store != nullptr && store->in.count == 24) --store->in.count;
            }),
            Names{"prefill"});
}

TEST_P(Invariants, Decode) {
  EXPECT_EQ(failing([](engine::Op& op, const auto&) {
              auto* store = std::get_if<engine::Store>(&op);
              if (store != nullptr && store->slot == 0 && store->in.count == 1) store->in.count = 0;
            }),
            Names{"decode"});
}

TEST_P(Invariants, Rollback) {
  // Slots that a rollback frees are never written again.
  EXPECT_EQ(
      failing([written = std::map<std::byte*, size_t>()](engine::Op& op, const auto&) mutable {
        auto* store = std::get_if<engine::Store>(&op);
        if (store == nullptr) return;
        const size_t before =
            std::exchange(written[store->page.data], store->slot + store->in.count);
        if (store->slot > 0 && store->slot < before) store->in.count = 0;
      }),
      Names{"rollback"});
}

TEST_P(Invariants, Sequences) {
  // Every sequence reads the keys of the first one seen.
  EXPECT_EQ(
      failing([keys = std::span<const engine::CachePage>()](engine::Op& op, const auto&) mutable {
        auto* attention = std::get_if<engine::Attention>(&op);
        if (attention == nullptr) return;
        if (keys.empty()) keys = attention->keys;
        attention->keys = keys;
      }),
      Names{"sequences"});
}

INSTANTIATE_TEST_SUITE_P(All, Invariants, ::testing::Values("avx", "cuda"),
                         [](const auto& backend) { return backend.param; });

}  // namespace
}  // namespace lockstep
