#include "harness/commands/bisect/by_cutting.hpp"

#include "base/progress.hpp"
#include "harness/causes/faults.hpp"
#include "harness/conversion/cut.hpp"

namespace lockstep {
namespace {

// All that makes a layer's kind, such as a window, a RoPE base, or experts.
std::vector<std::string> kind_of_layer(const reference::Graph& graph, size_t layer) {
  std::vector<std::string> ops;
  for (const reference::Node& node : graph) {
    if (std::cmp_not_equal(node.site.layer, layer)) continue;
    const auto* shape = reference::attention_shape(node.op);
    const auto* rope = reference::rope_of(node.op);
    ops.push_back(fmt::format("{} {} {} {}", reference::signature_of(node.op).name,
                              node.type.row().cols(),
                              shape != nullptr ? shape->window + shape->chunk : 0,
                              rope != nullptr ? rope->frequencies.back() : 0));
  }
  return ops;
}

reports::Place end_of(size_t layer) {
  return place_of({SiteKind::LayerOut, static_cast<int>(layer)});
}

// A cut, with what a server has made of it.
struct ServedCut {
  ScratchFolder folder;
  std::optional<AnyModel> model;
  servers::Interview interview;
};

class Cutter {
 public:
  Cutter(const servers::Target& target, const AnyModel& model, const SpecOptions& spec,
         const servers::Wishes& wishes, const JudgeOptions& options)
      : target_(target),
        model_(model),
        spec_(spec),
        wishes_(wishes),
        options_(options),
        quick_(options) {
    quick_.names_causes = quick_.audits = false;
  }

  reports::Verdict run() {
    const servers::Interview whole = servers::interview(target_, model_, wishes_, true);
    JudgeOptions options = options_;
    options.names_causes = false;
    reports::Verdict first = judge_interview(whole, model_, options);
    if (first.sites.front().ratio <= 1 || whole.miscount) return first;
    cuts_.push_back({0, model_.layers(), first.sites.front().ratio});

    const std::unique_ptr<ServedCut> shortest = narrow_down();
    const size_t layer = wrong_ - 1;
    const bool is_exact = right_ == layer;
    if (is_exact) notes_.push_back(try_alone(layer));

    options = options_;
    if (is_exact) options.faulty_layer = static_cast<int>(layer);
    reports::Verdict verdict = shortest
                                   ? judge_interview(shortest->interview, *shortest->model, options)
                                   : judge_interview(whole, model_, options);
    place(verdict.findings.back(), layer);
    if (!is_exact) {
      verdict.findings.back().after = right_ == 0 ? place_of({sites::embed}) : end_of(right_ - 1);
      verdict.warnings.push_back(
          fmt::format("some cuts could not be served, so the first wrong layer is one of {} to {}",
                      right_, layer));
    }
    if (shortest)
      verdict.findings.insert(verdict.findings.end(), whole.findings.begin(), whole.findings.end());
    verdict.model = model_.path().string();
    verdict.replies->cuts = cuts_;
    verdict.notes.insert(verdict.notes.end(), notes_.begin(), notes_.end());
    return verdict;
  }

 private:
  // Returns the shortest cut that diverges, or null if that is the whole model. A server may refuse
  // some, as llama.cpp does one whose layers all have a window, and then their neighbours are
  // tried.
  std::unique_ptr<ServedCut> narrow_down() {
    constexpr size_t most_refused = 6;
    std::unique_ptr<ServedCut> shortest;
    std::set<size_t> refused;
    while (refused.size() < most_refused) {
      size_t count = (right_ + wrong_) / 2;
      while (refused.contains(count)) ++count;
      if (count == wrong_) count = (right_ + wrong_) / 2;
      while (refused.contains(count)) --count;
      if (count == right_) break;
      try {
        auto cut = make_cut({0, count});
        if (!cut) throw Error("the first {} layers would be of other kinds by themselves", count);
        const bool fails = diverges(*cut, {0, count});
        (fails ? wrong_ : right_) = count;
        if (fails) shortest = std::move(cut);
      } catch (const Error& error) {
        throw_if_interrupted();
        refused.insert(count);
        notes_.emplace_back(error.what());
      }
    }
    if (cuts_.size() == 1 && !refused.empty())
      throw Error("no cut could be served: {}", notes_.front());
    return shortest;
  }

  // Null if a layer would change its kind, as it does where that follows from its number.
  std::unique_ptr<ServedCut> make_cut(RowRange kept) const {
    constexpr size_t tokens = 16;
    auto cut = std::make_unique<ServedCut>();
    cut->model.emplace(write_cut(model_.path(), model_.layers(), kept, cut->folder.path()), spec_);
    if (cut->model->layers() != kept.size() ||
        kind_of_layer(cut->model->graph(tokens), kept.size() - 1) !=
            kind_of_layer(model_.graph(tokens), kept.end - 1))
      return nullptr;
    return cut;
  }

  bool diverges(ServedCut& cut, RowRange kept) {
    concerning(fmt::format("with layers {} to {}", kept.begin, kept.end - 1), [&] {
      cut.interview = servers::interview(target_, *cut.model, wishes_, false);
      cuts_.push_back({kept.begin, kept.size(),
                       judge_interview(cut.interview, *cut.model, quick_).sites.front().ratio});
    });
    return cuts_.back().ratio > 1;
  }

  // There nothing drowns the layer's error. Returns what came of it, in words.
  std::string try_alone(size_t layer) {
    if (layer == 0)
      return "the embedding and the head are in every cut, so the fault may be in those, or in "
             "every layer";
    try {
      const auto cut = make_cut({layer, layer + 1});
      if (!cut)
        return fmt::format("layer {} was not served alone, where it would be of another kind",
                           layer);
      if (diverges(*cut, {layer, layer + 1}))
        return fmt::format("layer {} diverges alone too", layer);
      return fmt::format(
          "layer {} passes alone, so the fault goes by a layer's number or input, or is a small "
          "one in an earlier layer",
          layer);
    } catch (const Error& error) {
      throw_if_interrupted();
      return fmt::format("layer {} was not served alone: {}", layer, error.what());
    }
  }

  static void place(reports::Finding& finding, size_t layer) {
    const bool is_outside = layer == 0 && finding.cause &&
                            fault_named(finding.cause->name).shows_at == sites::logits.text();
    if (!is_outside) finding.place = end_of(layer);
  }

  const servers::Target& target_;
  const AnyModel& model_;
  const SpecOptions& spec_;
  const servers::Wishes& wishes_;
  const JudgeOptions& options_;
  JudgeOptions quick_;
  std::vector<reports::Cut> cuts_;
  std::vector<std::string> notes_;
  // So many of the first layers pass, and so many diverge.
  size_t right_ = 0;
  size_t wrong_ = model_.layers();
};

}  // namespace

reports::Verdict bisect_by_cutting(const servers::Target& target, const AnyModel& model,
                                   const SpecOptions& spec, const servers::Wishes& wishes,
                                   const JudgeOptions& options) {
  if (target.command.empty())
    throw Error("bisect serves cut copies of the model, so it needs --serve, and not --url");
  if (spec.graph || spec.adapter)
    throw Error("a model with a stored graph or an adapter cannot be cut");
  return Cutter(target, model, spec, wishes, options).run();
}

}  // namespace lockstep
