#include <fmt/format.h>

#include "harness/options/option.hpp"

namespace lockstep {

std::string options_as_markdown() {
  std::string table =
      "| option | meaning | commands | in a manifest |\n| --- | --- | --- | --- |\n";
  for (const Option& option : option_table()) {
    if (!option.name.starts_with('-') || option.rules.is_required ||
        option.commands == "make-model")
      continue;
    const OptionRules& rules = option.rules;
    const std::string usage =
        fmt::format("`{}{}{}`", option.name, option.value.empty() ? "" : " ", option.value);
    table += fmt::format(
        "| {} | {} | {} | {} |\n",
        rules.manual.empty() ? usage : fmt::format("[{}]({})", usage, rules.manual), option.help,
        replace_all(option.commands, " ", ", "),
        rules.manifest.empty() ? "" : fmt::format("`{}` in `{}`", option.key(), rules.manifest));
  }
  return table;
}

}  // namespace lockstep
