#include "cuda/attention_plan.hpp"

#include <gtest/gtest.h>

#include "base/random.hpp"

namespace lockstep {
namespace {

using cuda::AttentionPlan;

struct PlanCase {
  size_t rows = 1;
  size_t cached = 0;
  size_t head_dim = 128;
  std::vector<size_t> kv_head_of = {0, 0, 0, 0, 1, 1, 1, 1};
  Precision precision = Precision::Bf16;
  WeightType cache = WeightType::F32;
  size_t window = SIZE_MAX;
  cuda::DeviceLimits device = {132, 227 << 10, true};
  std::vector<cuda::HeadPair> heads = {};

  AttentionPlan plan() {
    std::vector<engine::KeyRange> visible;
    for (size_t end = cached + 1; end <= cached + rows; ++end)
      visible.push_back({end - std::min(end, window), end});
    const std::array pages = {engine::CachePage{cache}};
    engine::Attention op{};
    op.keys = op.values = pages;
    op.head_dim = head_dim;
    op.kv_head_of = kv_head_of;
    op.visible = visible;
    op.out.count = rows;
    return cuda::plan_attention(op, precision, device, heads);
  }
};

TEST(AttentionPlan, CoversEveryQueryAndKeyWithNoEmptyBlock) {
  Random random{3};
  for (int trial = 0; trial < 500; ++trial) {
    PlanCase one{.rows = 1 + random.bits() % 70,
                 .cached = random.bits() % 5000,
                 .head_dim = 2 * (1 + random.bits() % 160),
                 .kv_head_of = std::vector<size_t>(1 + random.bits() % 12),
                 .window = 1 + random.bits() % 6000};
    const size_t kv_heads = 1 + random.bits() % 3;
    for (size_t& kv : one.kv_head_of) kv = random.bits() % kv_heads;
    const AttentionPlan plan = one.plan();
    SCOPED_TRACE(trial);

    ASSERT_EQ(plan.groups * plan.group_heads, one.kv_head_of.size());
    std::set<unsigned> queries;
    for (size_t i = 0; i < one.heads.size(); ++i) {
      queries.insert(one.heads[i].query);
      ASSERT_EQ(one.heads[i].kv, one.kv_head_of.at(one.heads[i].query));
      ASSERT_EQ(one.heads[i].kv, one.heads[i - i % plan.group_heads].kv);
    }
    ASSERT_EQ(queries.size(), one.kv_head_of.size());
    ASSERT_EQ(plan.tiles, parts_of(one.rows * plan.group_heads, plan.tile_queries));
    ASSERT_EQ(plan.first_key, one.cached + 1 - std::min(one.cached + 1, one.window));
    ASSERT_EQ(plan.splits, parts_of(one.cached + one.rows - plan.first_key, plan.split_keys));
    ASSERT_EQ(plan.partial_floats > 0, plan.splits > 1);
  }
}

TEST(AttentionPlan, ALongDecodeIsSplitAcrossKeys) {
  EXPECT_EQ(PlanCase{.cached = 31}.plan().splits, 1);
  EXPECT_EQ(PlanCase{.cached = 4095}.plan().splits, 128);
}

TEST(AttentionPlan, TensorCoresTakeOnlyKeysThatNeedNoRounding) {
  EXPECT_TRUE(PlanCase{.rows = 16}.plan().uses_tensor_cores());
  EXPECT_TRUE((PlanCase{.rows = 16, .cache = WeightType::BF16}.plan().uses_tensor_cores()));
  EXPECT_FALSE((PlanCase{.rows = 16, .cache = WeightType::F16}.plan().uses_tensor_cores()));
  EXPECT_FALSE((PlanCase{.rows = 16, .cache = WeightType::Q8_0}.plan().uses_tensor_cores()));
  EXPECT_FALSE((PlanCase{.rows = 16, .precision = Precision::Tf32}.plan().uses_tensor_cores()));
}

TEST(AttentionPlan, KeepsToWhatATuringCardHas) {
  const cuda::DeviceLimits turing{40, 64 << 10, false};
  const auto tile_for = [&](size_t head_dim) {
    return PlanCase{.rows = 16, .head_dim = head_dim, .device = turing}.plan().tile_queries;
  };
  EXPECT_EQ(tile_for(128), AttentionPlan::wide_tile);
  EXPECT_EQ(tile_for(256), AttentionPlan::narrow_tile);
}

}  // namespace
}  // namespace lockstep
