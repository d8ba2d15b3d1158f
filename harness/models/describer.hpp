#pragma once

#include <filesystem>
#include <string>

#include "reference/formats/checkpoint.hpp"

namespace lockstep {

struct DescribeRequest {
  std::filesystem::path folder;
  size_t tokens = 0;
  bool may_pass_context = false;  // if not, the model's own context bounds `tokens`
  bool trusts_remote_code = false;
  const reference::Checkpoint* checkpoint = nullptr;  // the folder's, if it may be quantised
};

// The text of the folder's graph file. It comes from a fresh Python, which keeps a cache of them.
std::string describe_with_transformers(const DescribeRequest& request);

}  // namespace lockstep
