#include "base/named.hpp"
#include "harness/causes/faults.hpp"
#include "harness/cli/commands.hpp"
#include "harness/cli/output.hpp"

namespace lockstep::cli {
namespace {

reports::ListedFault describe(const Fault& fault) {
  reports::ListedFault listed;
  listed.name = fault.name;
  listed.description = fault.description;
  listed.advice = fault.advice;
  listed.shows_at = fault.shows_at;
  for (const SiteKind site : fault.sites) listed.sites.emplace_back(info(site).name);
  if (const auto& parameter = fault.parameter) {
    listed.parameter = parameter->name;
    if (parameter->usual) listed.usual = parameter->text_of(*parameter->usual);
    listed.choices.assign(parameter->choices.begin(), parameter->choices.end());
  }
  return listed;
}

}  // namespace

int faults_command(const Arguments& arguments) {
  std::span<const Fault> chosen = fault_table();
  if (arguments.fault) chosen = {&fault_named(*arguments.fault), 1};
  reports::FaultList list;
  for (const Fault& fault : chosen) list.faults.push_back(describe(fault));
  return publish(arguments, list);
}

}  // namespace lockstep::cli
