#include "model/site.hpp"

#include <gtest/gtest.h>

#include "base/error.hpp"
#include "model/weight.hpp"

namespace lockstep {
namespace {

TEST(Tables, AreIndexedByTheirEnums) {
  for (const SiteInfo& site : site_table) EXPECT_EQ(info(site.kind).name, site.name);
  for (const WeightTypeInfo& type : all_types) EXPECT_EQ(info(type.type).name, type.name);
}

TEST(Site, SortsInGraphOrder) {
  using enum SiteKind;
  const std::vector<Site> sites = {{Tokens},      {Embed},        {AttnNorm, 0}, {LayerOut, 0},
                                   {AttnNorm, 2}, {AttnNorm, 10}, {FinalNorm},   {Logits}};
  for (size_t i = 1; i < sites.size(); ++i) EXPECT_TRUE(sites[i - 1] < sites[i]) << i;
}

TEST(Site, ParsesEverySpelling) {
  for (const auto* text : {"layers/3/q_rope", "/layers/3/q_rope", "layers.3.q_rope", "3:q_rope"}) {
    EXPECT_EQ(parse_site(text).path(), "layers/3/q_rope");
  }
  for (const auto* text : {"", "q_rope", "3:logits", "x:q_rope", "-1:q_rope", "3:q_rop"}) {
    EXPECT_THROW(parse_site(text), Error) << text;
  }
}

}  // namespace
}  // namespace lockstep
