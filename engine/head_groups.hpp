#pragma once

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

namespace lockstep::engine {

struct HeadPair {
  unsigned query;
  unsigned kv;
};

// Lists the heads so that those of a group read the same KV head, and returns the size of a group.
inline size_t group_heads(std::span<const size_t> kv_head_of, std::vector<HeadPair>& heads) {
  heads.clear();
  for (unsigned head = 0; head < kv_head_of.size(); ++head)
    heads.push_back({head, static_cast<unsigned>(kv_head_of[head])});
  std::ranges::sort(heads, {}, [](HeadPair pair) { return std::pair(pair.kv, pair.query); });
  size_t group = heads.size();
  for (size_t i = 1; i < heads.size(); ++i) {
    if (heads[i].kv != heads[i - 1].kv) group = std::gcd(group, i);
  }
  return group;
}

}  // namespace lockstep::engine
