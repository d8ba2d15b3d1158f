#pragma once

#include "harness/options/arguments.hpp"
#include "harness/run/dump_of_calls.hpp"

namespace lockstep::cli {

// A trace whose tensors are all sites, with --model or else the model that it records.
struct TraceWithModel {
  TraceWithModel(const std::filesystem::path& path, const Arguments& arguments);

  std::optional<DumpOfCalls> calls;
  std::optional<AnyModel> model;
  std::unique_ptr<Trace> trace;
};

// For a command that needs no model of its own. open() serves unless tensors must be paired.
std::unique_ptr<Trace> open_paired(const std::filesystem::path& path, const Arguments& arguments,
                                   const std::function<std::unique_ptr<Trace>()>& open);

}  // namespace lockstep::cli
