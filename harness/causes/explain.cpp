#include "harness/causes/explain.hpp"

#include "harness/causes/ranking.hpp"
#include "harness/causes/search.hpp"

namespace lockstep {
namespace {

constexpr size_t most_fruitless_searches = 3;  // at sites of one name

// In f32 the limit on single values is sharp enough, and a sum's errors may well point one way.
bool exceeds_rms_limit(const ReplayPlan& plan, const SiteJudgement& judgement) {
  return judgement.largest_rms && judgement.largest_rms->ratio > 1 &&
         storage_roundoff(plan.options.numerics) > info(Precision::F32).roundoff;
}

bool are_of_one_fault(const std::vector<Proof>& proofs) {
  return !proofs.empty() && std::ranges::all_of(proofs, [&](const Proof& proof) {
    return proof.hypothesis.fault == proofs.front().hypothesis.fault;
  });
}

// Where a search may stop.
enum class Depth { Listed, Any };

class Explainer {
 public:
  Explainer(const ReplayPlan& plan, size_t judged_rows) : plan_(plan), judged_rows_(judged_rows) {}

  // Sites come in graph order.
  void examine(SiteJudgement& judgement);
  // Scores and probabilities show too little of some faults, so they take the cause that their
  // layer's attn_context shows, if it shows one.
  void examine_again(SiteJudgement& judgement);

 private:
  // What has been found at earlier sites of the same name.
  struct History {
    std::optional<Hypothesis> named;
    size_t fruitless_searches = 0;
  };

  std::vector<Proof> recall(Search& search, const History& history, Depth depth) const;
  std::vector<Proof> search_afresh(Search& search, size_t index, reports::Finding& finding,
                                   Depth depth);
  const Fault* investigate(const SiteJudgement& judgement, reports::Finding& finding, Depth depth);

  const ReplayPlan& plan_;
  reference::Lifted lifted_;
  size_t judged_rows_;
  std::optional<Budget> budget_;
  // Apart for sites that fail and that pass.
  std::map<std::tuple<SiteName, bool, Depth>, History> histories_;
  std::optional<Hypothesis> last_named_;
  // After a finding that has no cause, tensors that were paired by value may be at the wrong sites.
  // A general cause, or another input, would then describe the pairing, and not the engine.
  bool doubts_the_pairing_ = false;
  std::set<int> with_unexplained_weights_;          // layers
  std::map<int, reports::Cause> attention_causes_;  // by layer
};

std::vector<Proof> Explainer::recall(Search& search, const History& history, Depth depth) const {
  std::optional<Proof> proof;
  if (history.named) {
    proof = search.recall(*history.named, false);
  } else if (last_named_ && (depth == Depth::Any || !last_named_->fault->is_general())) {
    proof = search.recall(*last_named_, true);
  }
  return proof ? std::vector{*proof} : std::vector<Proof>();
}

std::vector<Proof> Explainer::search_afresh(Search& search, size_t index, reports::Finding& finding,
                                            Depth depth) {
  const auto is_settled = [&] {
    return std::ranges::any_of(search.proofs(), [&](const Proof& proof) {
      return proof.is_sharp && !proof.is_scoped() && !may_be_a_factor(proof, plan_.graph[index]);
    });
  };
  search.try_listed();
  if (depth == Depth::Any && !is_settled()) search.try_general();
  if (depth == Depth::Any && !is_settled()) search.try_costly();
  std::vector<Proof> proofs = best_proofs(search.proofs());
  if (are_of_one_fault(proofs) && !may_be_a_factor(proofs.front(), plan_.graph[index]) &&
      !search.has_a_null_rival(proofs.front()))
    return proofs;
  finding.candidates.clear();
  for (const Proof& proof : proofs) {
    if (const std::string name(proof.hypothesis.fault->name);
        std::ranges::count(finding.candidates, name) == 0)
      finding.candidates.push_back(name);
  }
  return {};
}

const Fault* Explainer::investigate(const SiteJudgement& judgement, reports::Finding& finding,
                                    Depth depth) {
  // Any one search leaves some work for the sites after it.
  constexpr double share_of_a_search = 0.75;
  if (!budget_) {
    budget_.emplace(plan_, judged_rows_);
    lifted_ = reference::lift(plan_.graph);
  }
  History& history = histories_[{judgement.site.name, finding.is_pooled, depth}];
  const bool may_search =
      history.fruitless_searches < most_fruitless_searches && budget_->left() > 0;
  if (!history.named && !may_search) return nullptr;

  const size_t index = plan_.index_of(judgement.site);
  Tester tester(plan_, lifted_, index, judgement.finding_row, finding);
  Budget budget = budget_->share(share_of_a_search);
  Search search(tester, budget);
  std::vector<Proof> proofs = recall(search, history, depth);
  if (proofs.empty() && may_search) {
    budget.spend(tester.around().work_under(nullptr, true));
    proofs = search_afresh(search, index, finding, depth);
    history.fruitless_searches += proofs.empty() ? 1 : 0;
  }
  // A row that is suspect only for its RMS is explained only if that RMS goes away.
  if (proofs.empty() ||
      (finding.is_pooled && proofs.front().evidence.largest_row_rms > row_rms_limit))
    return nullptr;
  if (doubts_the_pairing_ && proofs.front().hypothesis.generator->blames_inputs) return nullptr;
  finding.cause = describe(proofs, tester);
  finding.candidates.clear();
  history.named = last_named_ = proofs.front().hypothesis;
  return proofs.front().hypothesis.fault;
}

void Explainer::examine(SiteJudgement& judgement) {
  const Site site = judgement.site;
  const reference::Node& node = plan_.graph[plan_.index_of(site)];
  const bool is_context = reference::is_attention(node.op);
  const bool is_by_key = node.type.has(reference::AxisMark::Key);
  const bool fails = judgement.result.status == reports::SiteStatus::Diverges;
  const bool may_explain_weights =
      is_context && judgement.largest_rms && with_unexplained_weights_.contains(site.layer);
  if (reference::kind_of(node.op) == reference::OpKind::Choice) return;
  if (!fails && !exceeds_rms_limit(plan_, judgement) && !may_explain_weights) return;

  reports::Finding& finding = fails ? *judgement.finding : *judgement.largest_rms;
  // A wrong gain has failed already, so no fitted cause can turn a pass into a failure here.
  finding.is_pooled = finding.is_pooled && !judgement.has_wrong_gain;
  const Fault* named = investigate(judgement, finding,
                                   is_by_key || doubts_the_pairing_ ? Depth::Listed : Depth::Any);
  finding.is_pooled = finding.is_pooled || judgement.has_wrong_gain;
  if (named == nullptr && fails && !is_by_key && !plan_.trace->info.map.empty())
    doubts_the_pairing_ = true;
  if (named == nullptr && is_by_key && fails) with_unexplained_weights_.insert(site.layer);
  if (named != nullptr && is_context && !named->traits.spares_scores)
    attention_causes_[site.layer] = *finding.cause;
}

void Explainer::examine_again(SiteJudgement& judgement) {
  if (!judgement.finding || judgement.finding->cause ||
      !plan_.graph[plan_.index_of(judgement.site)].type.has(reference::AxisMark::Key))
    return;
  if (const auto cause = attention_causes_.find(judgement.site.layer);
      cause != attention_causes_.end()) {
    judgement.finding->cause = cause->second;
    judgement.finding->cause->evidence.insert(0, "at attn_context, ");
    judgement.finding->candidates.clear();
  } else if (judgement.result.status == reports::SiteStatus::Diverges && !doubts_the_pairing_) {
    investigate(judgement, *judgement.finding, Depth::Any);
  }
}

}  // namespace

void name_causes(const ReplayPlan& plan, std::vector<SiteJudgement>& judgements) {
  size_t judged_rows = 0;
  for (const SiteJudgement& judgement : judgements) judged_rows += judgement.rows.size();
  Explainer explainer(plan, judged_rows);
  for (SiteJudgement& judgement : judgements) explainer.examine(judgement);
  for (SiteJudgement& judgement : judgements) explainer.examine_again(judgement);
}

void fail_explained_rows(const ReplayPlan& plan, std::vector<SiteJudgement>& judgements) {
  for (SiteJudgement& judgement : judgements) {
    if (!exceeds_rms_limit(plan, judgement) || !judgement.largest_rms->cause) continue;
    judgement.finding = judgement.largest_rms;
    judgement.result.status = reports::SiteStatus::Diverges;
    judgement.result.ratio = judgement.finding->ratio;
  }
}

}  // namespace lockstep
