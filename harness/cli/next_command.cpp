#include "harness/cli/next_command.hpp"

#include <fmt/format.h>

#include "harness/options/option.hpp"

namespace lockstep::cli {
namespace {

bool has_only(std::string_view text, std::string_view marks) {
  return std::ranges::all_of(text, [&](char letter) {
    return std::isalnum(static_cast<unsigned char>(letter)) != 0 ||
           marks.find(letter) != std::string_view::npos;
  });
}

std::string for_a_shell(const std::string& text) {
  if (!text.empty() && has_only(text, "%+,-./:=@_")) return text;
  return fmt::format("'{}'", replace_all(text, "'", R"('\'')"));
}

// A command or a URL may hold a secret, and reports get passed on. So unless it is a bare path or
// address, the name of the value stands in for it, as it does for a long input.
std::string value_of(const Option& option, const std::string& text) {
  constexpr size_t longest_input = 200;
  const bool may_be_secret =
      is_among(option.name, "--run --serve --url") && !has_only(text, "-./:_");
  const bool is_long = is_among(option.name, "--prompt --tokens") &&
                       (text.size() > longest_input || text.find('\n') != std::string::npos);
  if (may_be_secret) return option.value;
  return is_long ? "INPUT" : for_a_shell(text);
}

std::string retyped(const Arguments& arguments, std::string_view command,
                    std::string_view left_out = "") {
  constexpr std::string_view for_one_run =
      "--json --junit --markdown --html --git --shard --update -v,--verbose";
  std::string words = fmt::format("lockstep {}", command);
  for (const auto& [name, text] : arguments.typed) {
    const auto option =
        std::ranges::find_if(option_table(), [&, &wanted = name](const Option& one) {
          return one.name == wanted && one.is_of(command);
        });
    if (option == option_table().end() || is_among(name, for_one_run) || is_among(name, left_out))
      continue;
    if (!name.starts_with('-')) {
      words += " " + for_a_shell(text.starts_with('-') ? "./" + text : text);
    } else if (option->store.kind == Store::Kind::Flag) {
      words += " " + name;
    } else {
      words +=
          fmt::format(" {}{}{}", name, text.starts_with('-') ? "=" : " ", value_of(*option, text));
    }
  }
  return words;
}

}  // namespace

std::string next_command(const Arguments& arguments, const reports::Verdict& verdict) {
  const reports::Finding& first = verdict.findings.front();
  const std::string& command = arguments.command_name;
  if (command == "verify" && first.method == "replies") {
    return arguments.url ? retyped(arguments, "bisect", "--url") + " --serve COMMAND"
                         : retyped(arguments, "bisect");
  }
  const bool is_in_an_op = first.method == "replay" && verdict.is_of_tokens &&
                           !is_among(first.place.site, "tokens positions");
  if (command == "verify" && is_in_an_op) return retyped(arguments, "bisect", "--seed");
  if (command == "check" && is_in_an_op && !first.after && !first.rank && !arguments.earlier_trace)
    return retyped(arguments, "repro") + " -o case";
  return retyped(arguments, command) + " --verbose";
}

}  // namespace lockstep::cli
