#include "harness/diagnosis/diagnoser.hpp"

#include "harness/diagnosis/inquiry.hpp"

namespace lockstep {
namespace {

constexpr size_t most_fruitless_searches = 3;  // at sites of one name

// The proofs that cannot be told from the best one, which comes first.
std::vector<Proof> search(Inquiry& inquiry) {
  std::vector<Proof> proofs;
  for (const Fault& fault : fault_table()) {
    if (fault.suppose == nullptr) continue;
    if (auto proof = inquiry.prove(fault)) proofs.push_back(std::move(*proof));
  }
  std::ranges::stable_sort(proofs, {}, [](const Proof& proof) { return proof.evidence.misfit; });
  const double best = proofs.empty() ? 0 : proofs.front().evidence.misfit;
  std::erase_if(proofs, [&](const Proof& proof) { return !rivals(proof.evidence.misfit, best); });
  const auto is_general = [](const Proof& proof) { return proof.hypothesis.fault->is_general; };
  if (!std::ranges::all_of(proofs, is_general)) std::erase_if(proofs, is_general);
  return proofs;
}

// A stray factor is a common fault that is on no list, and several listed ones can mimic it.
bool may_be_a_factor(const Proof& proof, const reference::Node& node) {
  const bool factor_is_listed = node.role == SiteKind::Embed || node.role == SiteKind::AttnScores ||
                                proof.hypothesis.fault->is_a_factor;
  return !factor_is_listed && !proof.hypothesis.guess.only_noisier &&
         rivals(proof.evidence.misfit_of_factor(), proof.evidence.misfit);
}

// In f32 the limit on single values is sharp enough, and a sum's errors may well point one way.
bool exceeds_rms_limit(const ReplayPlan& plan, const SiteJudgement& judgement) {
  return judgement.largest_rms && judgement.largest_rms->ratio > 1 &&
         storage_roundoff(plan.options.numerics) > info(Precision::F32).roundoff;
}

class Diagnoser {
 public:
  Diagnoser(const ReplayPlan& plan, const Model* model) : plan_(plan), model_(model) {}

  // Sites come in graph order.
  void examine(SiteJudgement& judgement);
  // Scores and probabilities show too little of some faults, so they take the cause that their
  // layer's attn_context shows.
  void share_cause(SiteJudgement& judgement) const;

 private:
  // What has been found at earlier sites of the same name.
  struct History {
    std::optional<Hypothesis> named;
    size_t fruitless_searches = 0;
  };

  std::optional<Hypothesis> investigate(size_t index, size_t row, reports::Finding& finding,
                                        History& history) const;

  const ReplayPlan& plan_;
  const Model* model_;
  std::map<std::pair<SiteName, bool>, History> histories_;  // apart for sites that fail and pass
  std::set<int> with_unexplained_weights_;                  // layers
  std::map<int, reports::Cause> attention_causes_;          // by layer
};

std::optional<Hypothesis> Diagnoser::investigate(size_t index, size_t row,
                                                 reports::Finding& finding,
                                                 History& history) const {
  if (!history.named && history.fruitless_searches == most_fruitless_searches) return {};
  Inquiry inquiry(plan_, model_, index, row,
                  finding.head * plan_.shape_of(index).width + finding.column);
  // A fault is usually in every layer.
  std::optional<Proof> proof;
  if (history.named && inquiry.concerns(*history.named)) proof = inquiry.prove(*history.named);
  if (!proof && history.fruitless_searches < most_fruitless_searches) {
    const std::vector<Proof> proofs = search(inquiry);
    if (proofs.size() == 1 && !may_be_a_factor(proofs.front(), plan_.graph[index])) {
      proof = proofs.front();
    } else {
      for (const Proof& one : proofs) finding.candidates.emplace_back(one.hypothesis.fault->name);
      ++history.fruitless_searches;
    }
  }
  // A row that is suspect only for its RMS is explained only if that RMS goes away.
  if (!proof || (finding.is_pooled && proof->evidence.largest_row_rms > row_rms_limit)) return {};
  finding.cause = inquiry.describe(*proof);
  return history.named = proof->hypothesis;
}

void Diagnoser::examine(SiteJudgement& judgement) {
  const Site site = judgement.site;
  const size_t index = plan_.index_of(site);
  const bool is_context = plan_.graph[index].role == SiteKind::AttnContext;
  const bool fails = judgement.result.status == reports::SiteStatus::Diverges;
  const bool may_explain_weights =
      is_context && judgement.largest_rms && with_unexplained_weights_.contains(site.layer);
  if (reference::kind_of(plan_.graph[index].op) == reference::OpKind::Choice) return;
  if (!fails && !exceeds_rms_limit(plan_, judgement) && !may_explain_weights) return;

  reports::Finding& finding = fails ? *judgement.finding : *judgement.largest_rms;
  const auto named =
      investigate(index, judgement.finding_row, finding, histories_[{site.name, fails}]);
  if (!named && plan_.graph[index].type.has(reference::AxisMark::Key) && fails)
    with_unexplained_weights_.insert(site.layer);
  // A fault that only attn_context can have is no cause of wrong scores.
  if (named && is_context && named->fault->sites.size() > 1)
    attention_causes_[site.layer] = *finding.cause;
}

void Diagnoser::share_cause(SiteJudgement& judgement) const {
  const auto cause = attention_causes_.find(judgement.site.layer);
  if (!judgement.finding || judgement.finding->cause || cause == attention_causes_.end() ||
      !plan_.graph[plan_.index_of(judgement.site)].type.has(reference::AxisMark::Key))
    return;
  judgement.finding->cause = cause->second;
  judgement.finding->cause->evidence.insert(0, "at attn_context, ");
  judgement.finding->candidates.clear();
}

}  // namespace

void name_causes(const ReplayPlan& plan, const Model* model,
                 std::vector<SiteJudgement>& judgements) {
  Diagnoser diagnoser(plan, model);
  for (SiteJudgement& judgement : judgements) diagnoser.examine(judgement);
  for (SiteJudgement& judgement : judgements) diagnoser.share_cause(judgement);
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
