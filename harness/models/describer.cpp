#include "harness/models/describer.hpp"

#include "base/json_file.hpp"
#include "base/python.hpp"
#include "harness/models/own_code.hpp"

namespace lockstep {
namespace {

// Only the reference knows the formats, so it tells Python which tensors they stand for.
std::string list_quantised(const reference::Checkpoint* checkpoint) {
  Json list = {{"matrices", Json::object()}, {"parts", Json::array()}};
  if (checkpoint == nullptr) return list.dump();
  for (const auto& [name, tensor] : checkpoint->quantised())
    list["matrices"][name] = {{"shape", tensor.shape}, {"transposed", tensor.was_transposed}};
  for (const auto& [name, tensor] : checkpoint->store.tensors) {
    if (checkpoint->is_a_part(name)) list["parts"].push_back(name);
  }
  return list.dump();
}

std::string tied_to_its_code(std::string_view text, const std::filesystem::path& folder) {
  Json graph = parse_json_object(text);
  graph["code"] =
      field(graph, "own_code", false) ? Json(checksums_of_code(folder)) : Json::object();
  graph.erase("own_code");
  return graph.dump() + "\n";
}

}  // namespace

std::string describe_with_transformers(const DescribeRequest& request) {
  return tied_to_its_code(
      run_python(
          {.module = "describing.command",
           .arguments = {std::filesystem::absolute(request.folder), std::to_string(request.tokens),
                         request.may_pass_context ? "past" : "within",
                         request.trusts_remote_code ? "trusted" : "untrusted"},
           .input = list_quantised(request.checkpoint),
           .result = "graph",
           .packages = "torch transformers",
           .limit = std::chrono::hours(24)}),
      request.folder);
}

std::string describe_calls(const DescribeRequest& request, const std::filesystem::path& dump,
                           const std::filesystem::path& joined) {
  return tied_to_its_code(
      run_python(
          {.module = "calls.command",
           .arguments = {std::filesystem::absolute(request.folder), std::filesystem::absolute(dump),
                         joined, request.trusts_remote_code ? "trusted" : "untrusted"},
           .input = list_quantised(request.checkpoint),
           .result = "graph",
           .packages = "torch transformers",
           .limit = std::chrono::hours(24)}),
      request.folder);
}

}  // namespace lockstep
