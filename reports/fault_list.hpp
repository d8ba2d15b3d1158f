#pragma once

#include <optional>
#include <string>
#include <vector>

namespace lockstep::reports {

struct ListedFault {
  std::string name;
  std::string description;
  std::string advice;
  std::string shows_at;
  std::vector<std::string> sites;
  std::optional<std::string> parameter;
  std::optional<std::string> usual;
  std::vector<std::string> choices;
};

struct FaultList {
  std::vector<ListedFault> faults;
};

// A line for each fault or, of a lone one, all that is known.
std::string render_text(const FaultList& list, bool colour);
std::string render_json(const FaultList& list);

}  // namespace lockstep::reports
