#include "harness/replay/rank_nodes.hpp"

#include "base/error.hpp"
#include "reports/breakdown.hpp"

namespace lockstep {
namespace {

using reference::CodedWeight;
using reference::Graph;
using reference::Node;
using reference::OpKind;

RowRange equal_share(size_t total, size_t index, size_t count) {
  return {total * index / count, total * (index + 1) / count};
}

class RankNodes {
 public:
  RankNodes(const Graph& graph, const Trace& trace)
      : graph_(graph), trace_(trace), shares_(Shares::parse(trace.info.shares)) {
    for (const auto& [site, stored] : trace.sites) {
      if (const auto own = SiteOfRank::of(site))
        (own->is_partial_sum ? parts_ : copies_)[own->whole].push_back(*own);
    }
    for (auto& [site, parts] : parts_) std::ranges::sort(parts, {}, &SiteOfRank::rank);
  }

  Graph build() {
    result_.qk_order = graph_.qk_order;
    result_.origin = graph_.origin;
    for (size_t index = 0; index < graph_.size(); ++index) {
      const Site site = graph_[index].site;
      for (size_t part = 0; part < parts_[site].size(); ++part) add_partial_sum(index, part);
      // The logits must stay last.
      if (index + 1 == graph_.size()) add_copies(index);
      moved_.push_back(add(graph_[index], {}));
      if (index + 1 < graph_.size()) add_copies(index);
    }
    return std::move(result_);
  }

 private:
  using Replacements = std::map<size_t, size_t>;  // from a node of the model to one of the result

  size_t add(Node node, const Replacements& replacements) {
    for (size_t& input : node.inputs)
      input = replacements.contains(input) ? replacements.at(input) : moved_[input];
    if (node.order_of) node.order_of = moved_[*node.order_of];
    result_.push_back(std::move(node));
    return result_.size() - 1;
  }

  // A rank goes on from its own copies.
  void add_copies(size_t index) {
    for (const SiteOfRank& copy : copies_[graph_[index].site]) {
      Node node = graph_[index];
      node.site = copy.site();
      const size_t added = add(node, own_copies_[copy.rank]);
      own_copies_[copy.rank][index] = added;
    }
  }

  void add_partial_sum(size_t index, size_t part) {
    Node node = graph_[index];
    const std::vector<SiteOfRank>& parts = parts_[node.site];
    Replacements replacements = own_copies_[parts[part].rank];
    if (reference::kind_of(node.op) == OpKind::Product) {
      CodedWeight& weight = *reference::output_weights(node.op);
      weight = reference::only_within(weight, {0, weight.rows}, inputs_of(index, part));
      if (part > 0 || adds_bias_to_the_sum(graph_[index])) *reference::bias_of(node.op) = {};
    } else {
      add_share_of_experts(index, part, replacements);
    }
    node.site = parts[part].site();
    add(node, replacements);
  }

  // The rank's share of a product's input, as that was dumped, or else an equal one.
  RowRange inputs_of(size_t index, size_t part) {
    const Node& node = graph_[index];
    const std::vector<SiteOfRank>& parts = parts_[node.site];
    const std::vector<Shares::Share>& dumped = shares_.by_site[graph_[node.inputs[0]].site];
    if (dumped.size() == parts.size()) return dumped[part].columns;
    if (dumped.size() > parts.size())
      throw Error("only {} of {} ranks hold their part of '{}'", parts.size(), dumped.size(),
                  node.site.path());
    require_several(parts);
    return equal_share(reference::output_weights(node.op)->cols, part, parts.size());
  }

  static void require_several(const std::vector<SiteOfRank>& parts) {
    if (parts.size() == 1)
      throw Error("only rank {} holds a part of '{}'; a rank may be missing", parts[0].rank,
                  parts[0].whole.path());
  }

  // Some engines do, and others give it to the first rank. The sum of the parts shows which.
  bool adds_bias_to_the_sum(const Node& node) {
    const std::vector<double> bias = reference::operands_of(node.op).vectors.at("bias");
    RowSet rows = trace_.rows_of(node.site);
    for (const SiteOfRank& part : parts_[node.site])
      rows = rows.intersect(trace_.rows_of(part.site()));
    if (rows.empty()) return false;
    const RowRange row{rows.runs().front().begin, rows.runs().front().begin + 1};
    const auto along_bias = [&](Site site) {
      const std::vector<double> values = trace_.read(site, row).values;
      return values.size() < bias.size() ? 0 : reference::dot(bias, values);
    };
    double added = along_bias(node.site);
    for (const SiteOfRank& part : parts_[node.site]) added -= along_bias(part.site());
    return 2 * added > reference::dot(bias, bias);
  }

  // The nodes from the experts' last product on, with only the rank's equal share of the experts.
  void add_share_of_experts(size_t index, size_t part, Replacements& replacements) {
    const Site site = graph_[index].site;
    size_t first = index;
    while (first > 0 && graph_[first].site.layer == site.layer &&
           reference::kind_of(graph_[first].op) != OpKind::Experts)
      --first;
    if (reference::kind_of(graph_[first].op) != OpKind::Experts || first == index)
      throw Error("'{}' is no product and no sum over experts, so it has no parts", site.path());
    require_several(parts_[site]);
    std::set<size_t> reached{first};
    for (size_t at = first; at < index; ++at) {
      Node node = graph_[at];
      if (at == first) {
        CodedWeight& all = *reference::large_weights(node.op);
        const size_t outputs = node.type.row().width;
        const RowRange own = equal_share(all.rows / outputs, part, parts_[site].size());
        all = reference::only_within(all, {own.begin * outputs, own.end * outputs}, {0, all.cols});
      } else if (std::ranges::none_of(node.inputs,
                                      [&](size_t input) { return reached.contains(input); })) {
        continue;
      }
      reached.insert(at);
      node.site.name = SiteName(fmt::format("node {} of rank {}", result_.size(), part));
      node.is_site = false;
      replacements[at] = add(node, replacements);
    }
  }

  const Graph& graph_;
  const Trace& trace_;
  Shares shares_;
  std::map<Site, std::vector<SiteOfRank>> parts_, copies_;  // by the model's site
  std::map<size_t, Replacements> own_copies_;               // by rank
  std::vector<size_t> moved_;  // where the model's nodes are in the result
  Graph result_;
};

// What the ranks hold of one of the model's sites.
struct RankResults {
  reports::Breakdown values{"rank", {}};  // their shares or copies
  reports::Breakdown parts{"part", {}};
};

Site whole_site_of(Site site) {
  const auto own = SiteOfRank::of(site);
  return own ? own->whole : site;
}

// Moves a site's results by rank to `results`.
void take_results(SiteJudgement& judgement, const std::vector<Shares::Share>& shares,
                  RankResults& results) {
  const auto own = SiteOfRank::of(judgement.site);
  auto& groups = (own && own->is_partial_sum ? results.parts : results.values).groups;
  std::vector<reports::Breakdown>& breakdowns = judgement.result.detail->breakdowns;
  const auto of_shares = std::ranges::find(breakdowns, results.values.by, &reports::Breakdown::by);
  if (of_shares != breakdowns.end()) {
    groups.insert(groups.end(), of_shares->groups.begin(), of_shares->groups.end());
    breakdowns.erase(of_shares);
  } else if (shares.size() == 1) {
    groups.push_back({static_cast<int64_t>(shares[0].rank), judgement.rows.size(),
                      judgement.finding ? judgement.finding->wrong_rows : 0,
                      judgement.result.ratio});
  }
}

// Each copy and each part is a site of its own, so a wrong one is shown beside the others.
void compare_ranks(const Shares& shares, std::vector<SiteJudgement>& judgements) {
  std::map<Site, RankResults> results;  // by the model's site, if some rank is wrong there
  for (const SiteJudgement& judgement : judgements) {
    if (judgement.finding) results.try_emplace(whole_site_of(judgement.site));
  }
  for (SiteJudgement& judgement : judgements) {
    const auto own = results.find(whole_site_of(judgement.site));
    if (own != results.end() && judgement.result.judged() &&
        shares.by_site.contains(judgement.site))
      take_results(judgement, shares.by_site.at(judgement.site), own->second);
  }
  for (SiteJudgement& judgement : judgements) {
    if (!judgement.finding) continue;
    const RankResults& own = results.at(whole_site_of(judgement.site));
    reports::add_breakdown(*judgement.result.detail, own.values);
    reports::add_breakdown(*judgement.result.detail, own.parts);
  }
}

}  // namespace

Graph with_nodes_of_ranks(Graph graph, const Trace& trace) {
  if (trace.info.shares.empty()) return graph;
  return concerning(fmt::format("trace '{}'", trace.name),
                    [&] { return RankNodes(graph, trace).build(); });
}

std::vector<Shares::Share> shares_of(const ReplayPlan& plan, size_t index) {
  std::vector<Shares::Share> shares =
      Shares::parse(plan.trace->info.shares).by_site[plan.graph[index].site];
  const size_t cols = plan.shape_of(index).cols();
  for (Shares::Share& share : shares) share.columns.end = std::min(share.columns.end, cols);
  std::erase_if(
      shares, [](const Shares::Share& share) { return share.columns.begin >= share.columns.end; });
  return shares;
}

void name_ranks(const ReplayPlan& plan, std::vector<SiteJudgement>& judgements) {
  const Shares shares = Shares::parse(plan.trace->info.shares);
  if (shares.ranks == 0) return;
  compare_ranks(shares, judgements);
  for (SiteJudgement& judgement : judgements) {
    if (!judgement.finding) continue;
    reports::Finding& finding = *judgement.finding;
    const size_t width = plan.shape_of(plan.index_of(judgement.site)).width;
    finding.rank = shares.rank_at(judgement.site, finding.head * width + finding.column);
    if (const auto own = SiteOfRank::of(judgement.site)) {
      finding.place = place_of(own->whole);
      finding.is_partial_sum = own->is_partial_sum;
    }
  }
}

}  // namespace lockstep
