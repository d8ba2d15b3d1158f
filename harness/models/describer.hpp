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

// The graph of the calls in a dump without tokens. It also writes `joined`, a dump of one step that
// has those calls' tensors under that graph's sites.
std::string describe_calls(const DescribeRequest& request, const std::filesystem::path& dump,
                           const std::filesystem::path& joined);

}  // namespace lockstep
