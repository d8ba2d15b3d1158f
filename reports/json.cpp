#include "reports/json.hpp"

#include "reports/verdict_fields.hpp"

namespace lockstep::reports {
namespace {

// A token may be half of a UTF-8 character.
std::string dump(Verdict verdict, int indent) {
  return encoding::fields_of(verdict).write().dump(indent, ' ', true,
                                                   Json::error_handler_t::replace);
}

// Only the first sites that diverge keep their pictures, which `report` can then draw.
void trim(Verdict& verdict, size_t kept) {
  bool has_details = false;
  for (SiteResult& site : verdict.sites) {
    if (site.status != SiteStatus::Diverges || kept == 0) site.detail.reset();
    kept -= site.detail ? 1 : 0;
    has_details = has_details || site.detail;
  }
  if (!has_details) verdict.tokens.clear();
}

}  // namespace

std::string render_json(const Verdict& verdict) {
  constexpr size_t most_details = 8;
  Verdict trimmed = verdict;
  trim(trimmed, trimmed.gate ? 0 : most_details);
  for (size_t i = 0; trimmed.gate && i < trimmed.gate->cases.size(); ++i)
    trim(trimmed.gate->cases[i].verdict, most_details);
  return dump(std::move(trimmed), 1) + "\n";
}

std::string render_compact_json(const Verdict& verdict) { return dump(verdict, -1); }

Verdict parse_json(const std::string& text) {
  try {
    Verdict verdict;
    encoding::fields_of(verdict).read(encoding::Parsed::parse(text));
    return verdict;
  } catch (const encoding::Parsed::exception& error) {
    const std::string_view message = error.what();
    throw std::runtime_error(
        fmt::format("not a verdict that --json wrote:{}", message.substr(message.find(' '))));
  } catch (const std::logic_error&) {  // from stod and stoi, whose messages are only their names
    throw std::runtime_error("not a verdict that --json wrote: a value or a layer is no number");
  }
}

}  // namespace lockstep::reports
