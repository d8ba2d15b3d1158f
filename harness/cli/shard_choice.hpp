#pragma once

#include "harness/options/arguments.hpp"
#include "reports/verdict.hpp"

namespace lockstep::cli {

// From "2/4", or for "auto" from the variables that MPI or Slurm give each process.
reports::Shard parse_shard(const std::string& text);

// Puts the shard's number in place of {shard} in the names of reports, so that each has its own.
void give_reports_their_shard(Arguments& arguments);

}  // namespace lockstep::cli
