#include "harness/models/describer.hpp"

#include "engine/model/json_file.hpp"
#include "harness/models/own_code.hpp"
#include "harness/support/child.hpp"
#include "harness/support/files.hpp"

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

}  // namespace

std::string describe_with_transformers(const DescribeRequest& request) {
  namespace fs = std::filesystem;
  const ScratchFolder scratch;
  for (const auto& [path, text] : describer_sources()) {
    fs::create_directories((scratch.path() / "lockstep" / path).parent_path());
    write_file(scratch.path() / "lockstep" / path, text);
  }
  write_file(scratch.path() / "lockstep" / "__init__.py", "");
  write_file(scratch.path() / "__main__.py",
             "from lockstep.describing.command import main\nmain()\n");

  const fs::path quantised = scratch.path() / "quantised.json";
  write_file(quantised, list_quantised(request.checkpoint));

  const char* chosen = std::getenv("LOCKSTEP_PYTHON");
  const std::string python = chosen != nullptr && *chosen != '\0' ? chosen : "python3";
  const fs::path output = scratch.path() / "output";
  std::optional<Child> child;
  try {
    child.emplace(std::vector<std::string>{python, scratch.path(), fs::absolute(request.folder),
                                           std::to_string(request.tokens),
                                           request.may_pass_context ? "past" : "within",
                                           request.trusts_remote_code ? "trusted" : "untrusted",
                                           quantised, output},
                  ".");
  } catch (const Error& error) {
    throw Error(
        "{}; install Python, run `pip install torch transformers`, and name that Python in "
        "LOCKSTEP_PYTHON unless it is python3",
        error.what());
  }
  const auto end = child->wait(std::chrono::hours(24));
  if (!end || !fs::exists(output)) {
    throw Error(
        "{} ended without a graph; it needs Python 3.10 and `pip install torch transformers`",
        python);
  }
  std::string text(MappedFile(output).text());
  if (end->was_killed || end->status != 0) throw Error("{}", text.substr(0, text.find('\n')));
  // This ties the graph to the code that it was made from.
  Json graph = parse_json_object(text);
  graph["code"] =
      field(graph, "own_code", false) ? Json(checksums_of_code(request.folder)) : Json::object();
  graph.erase("own_code");
  return graph.dump() + "\n";
}

}  // namespace lockstep
