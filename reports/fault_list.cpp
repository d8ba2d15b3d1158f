#include "reports/fault_list.hpp"

#include "reports/ordered_json.hpp"
#include "reports/palette.hpp"
#include "reports/wording.hpp"

namespace lockstep::reports {
namespace {

std::string in_full(const ListedFault& fault, const Palette& palette) {
  std::string text =
      fmt::format("{}: the engine {}\n", palette.strong(fault.name), fault.description);
  text += labelled("shows at", fault.shows_at) + labelled("advice", fault.advice);
  if (fault.parameter) {
    text += labelled("VALUE",
                     fmt::format("the {}{}{}; by default {}", *fault.parameter,
                                 fault.choices.empty() ? "" : ": ", fmt::join(fault.choices, ", "),
                                 fault.usual.value_or("the nearest that is wrong")));
  }
  if (!fault.sites.empty())
    text += labelled("SITE", fmt::format("{}", fmt::join(fault.sites, ", ")));
  return text + labelled("plant it", fmt::format("--inject {}{}{}", fault.name,
                                                 fault.parameter ? "[=VALUE]" : "",
                                                 fault.sites.empty() ? "" : "[@LAYER[:SITE]]"));
}

}  // namespace

std::string render_text(const FaultList& list, bool colour) {
  const Palette palette{colour};
  if (list.faults.size() == 1) return in_full(list.faults.front(), palette);
  constexpr std::string_view line = "{:<23} {:<18}  {}";
  std::string text = palette.strong(fmt::format(line, "fault", "shows at", "the engine")) + "\n";
  for (const ListedFault& fault : list.faults)
    text += fmt::format(line, fault.name + (fault.parameter ? "=" : ""), fault.shows_at,
                        fault.description) +
            "\n";
  return text + "\nThose with = take a value. `lockstep faults FAULT` says more of one.\n";
}

std::string render_json(const FaultList& list) {
  Json faults = Json::array();
  for (const ListedFault& fault : list.faults) {
    const Json parameter = {{"name", fault.parameter.value_or("")},
                            {"default", fault.usual ? Json(*fault.usual) : Json()},
                            {"choices", fault.choices}};
    faults.push_back({{"id", fault.name},
                      {"description", fault.description},
                      {"advice", fault.advice},
                      {"shows_at", fault.shows_at},
                      {"sites", fault.sites},
                      {"parameter", fault.parameter ? parameter : Json()}});
  }
  return Json{{"schema", 1}, {"faults", faults}}.dump(1) + "\n";
}

}  // namespace lockstep::reports
