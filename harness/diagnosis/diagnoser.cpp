#include "harness/diagnosis/diagnoser.hpp"

#include "harness/diagnosis/inquiry.hpp"

namespace lockstep {
namespace {

constexpr size_t most_fruitless_searches = 3;  // at one kind of site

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
  return proofs;
}

// A stray factor is a common fault that is on no list, and several listed ones can mimic it.
bool may_be_a_factor(const Proof& proof, SiteKind site) {
  const bool factor_is_listed = site == SiteKind::Embed || site == SiteKind::AttnScores;
  return !factor_is_listed && !proof.hypothesis.guess.only_noisier &&
         rivals(proof.evidence.misfit_of_factor(), proof.evidence.misfit);
}

}  // namespace

std::optional<Hypothesis> Diagnoser::investigate(size_t index, size_t row,
                                                 reports::Finding& finding, History& history,
                                                 bool needs_quiet_rows) const {
  if (!history.named && history.fruitless_searches == most_fruitless_searches) return {};
  Inquiry inquiry(plan_, index, row, finding.head * plan_.shape_of(index).width + finding.column);
  // A fault is usually in every layer.
  std::optional<Proof> proof;
  if (history.named && inquiry.concerns(*history.named)) proof = inquiry.prove(*history.named);
  if (!proof && history.fruitless_searches < most_fruitless_searches) {
    const std::vector<Proof> proofs = search(inquiry);
    if (proofs.size() == 1 && !may_be_a_factor(proofs.front(), plan_.graph[index].site.kind)) {
      proof = proofs.front();
    } else {
      for (const Proof& one : proofs) finding.candidates.emplace_back(one.hypothesis.fault->name);
      ++history.fruitless_searches;
    }
  }
  if (!proof || (needs_quiet_rows && proof->evidence.loudest_row > loud_row)) return {};
  finding.cause = inquiry.describe(*proof);
  return history.named = proof->hypothesis;
}

void Diagnoser::examine(size_t index, SiteJudgement& judgement) {
  const Site site = plan_.graph[index].site;
  const bool fails = judgement.result.status == reports::SiteStatus::Diverges;
  // In f32 the limit is sharp enough, and a sum's errors may well point one way.
  const bool is_loud = judgement.loudest && judgement.loudest->ratio > 1 &&
                       storage_roundoff(plan_.options.numerics) > info(Precision::F32).roundoff;
  const bool has_clue = site.kind == SiteKind::AttnContext && judgement.loudest &&
                        with_unexplained_weights_.contains(site.layer);
  if (!fails && !is_loud && !has_clue) return;

  reports::Finding& finding = fails ? *judgement.finding : *judgement.loudest;
  const auto named =
      investigate(index, judgement.finding_row, finding, histories_[{site.kind, fails}], !fails);
  if (!named && site.layout() == SiteLayout::Keys && fails)
    with_unexplained_weights_.insert(site.layer);
  if (!named) return;
  if (site.kind == SiteKind::AttnContext && named->fault->shows_at != site.name())
    attention_causes_[site.layer] = *finding.cause;
  if (fails || !is_loud) return;
  judgement.finding = finding;
  judgement.result.status = reports::SiteStatus::Diverges;
  judgement.result.ratio = finding.ratio;
}

void Diagnoser::share_causes(std::vector<SiteJudgement>& judgements) const {
  for (SiteJudgement& judgement : judgements) {
    if (!judgement.finding || judgement.finding->cause) continue;
    const Site site = parse_site(judgement.result.place.path());
    if (site.layout() != SiteLayout::Keys || !attention_causes_.contains(site.layer)) continue;
    judgement.finding->cause = attention_causes_.at(site.layer);
    judgement.finding->cause->evidence.insert(0, "at attn_context, ");
    judgement.finding->candidates.clear();
  }
}

}  // namespace lockstep
