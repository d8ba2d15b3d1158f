#include "reports/model_comparison.hpp"

#include "reports/ordered_json.hpp"
#include "reports/palette.hpp"
#include "reports/wording.hpp"

namespace lockstep::reports {
namespace {

std::string headline(const ModelDifference& difference) {
  return fmt::format("{} {}{}{}", difference.kind, difference.name,
                     difference.reason.empty() ? "" : ": ", difference.reason);
}

std::string describe_differences(const std::vector<ModelDifference>& differences,
                                 const Palette& palette) {
  constexpr size_t most_differences_listed = 8;
  std::string text = fmt::format("{} at {}\n", palette.bad("DIFFERENT"),
                                 palette.strong(printable(headline(differences[0]))));
  text += labelled("detail", differences[0].detail);
  for (size_t i = 1; i < std::min(differences.size(), most_differences_listed); ++i) {
    text += labelled(i == 1 ? "also" : "",
                     fmt::format("{} ({})", headline(differences[i]), differences[i].detail));
  }
  if (differences.size() > most_differences_listed)
    text += labelled("", fmt::format("and {} more", differences.size() - most_differences_listed));
  return text;
}

}  // namespace

std::string render_text(const ModelComparison& comparison, bool colour) {
  const Palette palette{colour};
  const std::string on_trust =
      comparison.gaps.empty()
          ? ""
          : printable(fmt::format(" (on trust: {})", fmt::join(comparison.gaps, "; ")));
  std::string text = comparison.differences.empty()
                         ? fmt::format("{}: the models agree{}\n", palette.good("PASS"), on_trust)
                         : describe_differences(comparison.differences, palette);
  text += "\nWhat was compared\n";
  text += labelled("A", comparison.source);
  text += labelled("B", comparison.conversion);
  text += labelled("parts", fmt::format("the settings, {}{}",
                                        comparison.compared_vocabulary ? "the vocabulary, " : "",
                                        counted(comparison.compared_tensors, "tensor")));
  if (comparison.closest_ratio > 0) {
    text += labelled("closest", fmt::format("{}, at {:.2g} of its limit", comparison.closest_tensor,
                                            comparison.closest_ratio));
  }
  for (const std::string& note : comparison.notes) text += labelled("note", note);
  for (const std::string& gap : comparison.gaps)
    text += comparison.differences.empty() ? "" : labelled("gap", gap);
  return text;
}

std::string render_json(const ModelComparison& comparison) {
  Json findings = Json::array();
  for (const auto& [kind, name, reason, detail] : comparison.differences) {
    findings.push_back({{"kind", kind},
                        {"name", name},
                        {"reason", reason.empty() ? Json() : Json(reason)},
                        {"detail", detail}});
  }
  const Json json = {{"schema", 1},
                     {"verdict", findings.empty() ? "pass" : "diverged"},
                     {"first", findings.empty() ? Json() : findings[0]},
                     {"findings", findings},
                     {"coverage",
                      {{"tensors", comparison.compared_tensors},
                       {"vocabulary", comparison.compared_vocabulary},
                       {"trusted", comparison.gaps}}},
                     {"notes", comparison.notes}};
  return json.dump(1, ' ', true, Json::error_handler_t::replace) + "\n";
}

}  // namespace lockstep::reports
