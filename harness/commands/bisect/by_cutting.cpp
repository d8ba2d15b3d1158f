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
    const reports::Verdict first = judge_interview(whole, model_, quick_);
    if (first.sites.front().ratio <= 1 || whole.miscount)
      return judge_interview(whole, model_, options_);
    cuts_.push_back({0, model_.layers(), first.sites.front().ratio});

    // The first `right` layers pass, and the first `wrong` diverge.
    size_t right = 0;
    size_t wrong = model_.layers();
    std::unique_ptr<ServedCut> shortest;
    while (wrong - right > 1) {
      const size_t middle = (right + wrong) / 2;
      auto cut = make_cut({0, middle});
      if (!cut)
        throw Error("a copy of the model's first {} layers has layers of other kinds", middle);
      const bool fails = diverges(*cut, {0, middle});
      (fails ? wrong : right) = middle;
      if (fails) shortest = std::move(cut);
    }
    const std::string alone = try_alone(right);

    JudgeOptions options = options_;
    options.faulty_layer = static_cast<int>(right);
    reports::Verdict verdict = shortest
                                   ? judge_interview(shortest->interview, *shortest->model, options)
                                   : judge_interview(whole, model_, options);
    place(verdict.findings.back(), right);
    if (shortest)
      verdict.findings.insert(verdict.findings.end(), whole.findings.begin(), whole.findings.end());
    verdict.model = model_.path().string();
    verdict.replies->cuts = cuts_;
    verdict.notes.push_back(alone);
    return verdict;
  }

 private:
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
    if (!is_outside)
      finding.place = {static_cast<int>(layer), std::string(info(SiteKind::LayerOut).name)};
  }

  const servers::Target& target_;
  const AnyModel& model_;
  const SpecOptions& spec_;
  const servers::Wishes& wishes_;
  const JudgeOptions& options_;
  JudgeOptions quick_;
  std::vector<reports::Cut> cuts_;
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
