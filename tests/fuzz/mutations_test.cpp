#include <gtest/gtest.h>

#include "base/named.hpp"
#include "base/random.hpp"
#include "tests/fuzz/targets.hpp"

namespace lockstep::fuzz {
namespace {

// A cut, a changed byte, or an extreme count in binary, as a real number or as text.
std::string damaged(std::string bytes, Random& random) {
  constexpr auto extremes =
      std::to_array<int64_t>({0, -1, 1 << 16, INT32_MAX, UINT32_MAX, INT64_MAX});
  const int64_t extreme = extremes[random.bits() % extremes.size()];
  const size_t at = random.bits() % bytes.size();
  const size_t digit = bytes.find_first_of("0123456789", at);
  switch (random.bits() % 5) {
    case 0: return bytes.substr(0, at);
    case 1: return bytes.replace(at, 1, 1, static_cast<char>(random.bits()));
    case 2: return bytes.replace(at, 4, reinterpret_cast<const char*>(&extreme), 4);
    case 3: return digit == std::string::npos ? "" : bytes.insert(digit + 1, "e30");
    default:
      return digit == std::string::npos ? "" : bytes.replace(digit, 1, std::to_string(extreme));
  }
}

class Parser : public ::testing::TestWithParam<size_t> {};

TEST_P(Parser, TakesItsSamplesAndTakesOrRefusesAnyDamageToThem) {
  const Target& target = targets()[GetParam()];
  const std::vector<std::string> seeds = target.seeds();
  for (const std::string& seed : seeds) ASSERT_NO_THROW(target.run(seed)) << seed.substr(0, 60);
  Random random{GetParam()};
  constexpr size_t trials = 300;
  size_t refused = 0;
  for (size_t trial = 0; trial < trials; ++trial) {
    const std::string bytes = damaged(seeds[trial % seeds.size()], random);
    ASSERT_NO_THROW(refused += accepts(target, bytes) ? 0 : 1) << "trial " << trial;
  }
  EXPECT_GT(refused, trials / 10);
}

TEST(Hdf5Heap, AFlippedBitInTheSizesOfTextsIsRefusedOrHarmless) {
  const Target& target = require_named(targets(), "hdf5", "target");
  const std::string trace = target.seeds().front();
  // The collection's header, and the first two checksums with their headers.
  constexpr size_t bytes = 16 + 2 * 32;
  const size_t heap = trace.find("GCOL");
  for (size_t bit = 0; bit < 8 * bytes; ++bit) {
    std::string flipped = trace;
    const size_t at = bit / 8;
    flipped.at(heap + at) ^= static_cast<char>(1 << bit % 8);
    const bool is_accepted = accepts(target, flipped);
    const size_t in_object = (at + 16) % 32;
    if (at >= 16 && (in_object < 2 || in_object / 4 == 2 || in_object >= 16)) {
      EXPECT_FALSE(is_accepted) << "an index, size or checksum, at bit " << bit;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(All, Parser, ::testing::Range<size_t>(0, targets().size()),
                         [](const auto& index) {
                           return std::string(targets()[index.param].name);
                         });

}  // namespace
}  // namespace lockstep::fuzz
