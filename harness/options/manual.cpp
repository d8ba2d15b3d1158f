#include <fmt/format.h>

#include "harness/options/option.hpp"

namespace lockstep {

std::string options_as_markdown() {
  std::string table = "| option | meaning | manifest |\n| --- | --- | --- |\n";
  for (const Option& option : option_table()) {
    if (!option.name.starts_with('-') || option.rules.is_required ||
        option.commands == "make-model")
      continue;
    const OptionRules& rules = option.rules;
    const std::string usage =
        fmt::format("`{}{}{}`", option.name, option.value.empty() ? "" : " ", option.value);
    const bool is_of_one_command = option.commands.find(' ') == std::string::npos;
    table +=
        fmt::format("| {}{} | {} | {}{} |\n",
                    rules.manual.empty() ? usage : fmt::format("[{}]({})", usage, rules.manual),
                    is_of_one_command ? fmt::format(" of `{}`", option.commands) : "", option.help,
                    rules.manifest.empty() ? "" : fmt::format("`{}`", rules.manifest),
                    rules.key.empty() ? "" : fmt::format(", as `{}`", rules.key));
  }
  return table;
}

}  // namespace lockstep
