#pragma once

#include <span>

#include "harness/options/arguments.hpp"
#include "model/config.hpp"
#include "reports/benchmark.hpp"
#include "reports/cache_report.hpp"
#include "reports/fault_list.hpp"
#include "reports/model_comparison.hpp"
#include "reports/verdict.hpp"

namespace lockstep::cli {

struct ReportFormat {
  const char* flag;
  std::optional<std::string> Arguments::*target;
  std::string (*render)(const reports::Verdict&);
};

std::span<const ReportFormat> report_formats();

// One line on standard error.
void complain(std::string_view message);

// Says so on standard error if `positions` go past the context that the model declares.
void warn_past_context(size_t context, size_t positions);

// Replaces older reports at once, so that their verdict cannot outlive a run that is killed.
void withdraw_old_verdict(const Arguments& arguments);

// To the terminal and to the reports. Returns the exit status.
int publish(const Arguments& arguments, reports::Verdict verdict);
int publish(const Arguments& arguments, const reports::ModelComparison& comparison);
int publish(const Arguments& arguments, const reports::CacheReport& report);
int publish(const Arguments& arguments, const reports::FaultList& faults);
int publish(const Arguments& arguments, const reports::Benchmark& benchmark);
int publish_error(const Arguments& arguments, const std::string& message);

}  // namespace lockstep::cli
