#include "base/error.hpp"
#include "base/json_depth.hpp"
#include "base/text.hpp"
#include "harness/cli/commands.hpp"
#include "harness/cli/output.hpp"
#include "harness/cli/protect.hpp"
#include "harness/cli/resolve.hpp"
#include "harness/cli/shard_choice.hpp"
#include "harness/commands/gate/gate.hpp"
#include "harness/commands/golden_of_calls.hpp"
#include "harness/run/open_trace.hpp"
#include "reports/gate.hpp"
#include "reports/json.hpp"
#include "reports/wording.hpp"

namespace lockstep::cli {

namespace fs = std::filesystem;

int golden_command(const Arguments& arguments) {
  const fs::path output = arguments.output.value();
  protect_inputs(arguments, output);
  if (fs::is_directory(output)) throw Error("'{}' is a folder; name a file", output.string());
  const AnyModel model(arguments.model.value(), arguments.model_options);
  const JudgeOptions options = judge_options_of(arguments);
  const GoldenRecipe recipe{options.filter, arguments.last_logits, arguments.compressed};
  std::string input = "one call";
  if (const auto inputs = call_inputs_of(arguments, model)) {
    write_golden_of_calls(model, arguments.model_options, *inputs, recipe, options.threads, output);
  } else {
    const Job job = job_of(arguments, model, {});
    warn_past_context(model.context(), job.rows());
    write_golden(model, job, recipe, options, output);
    input = reports::counted(job.rows(), "token");
  }
  fmt::print("Wrote {}: {} of {}, {:.0f} kB\n", reports::printable(output.string()),
             reports::counted(open_trace(output)->sites.size(), "site"), input,
             static_cast<double>(fs::file_size(output)) / 1000);
  return 0;
}

int gate_command(const Arguments& arguments) {
  gate::Options options{.updates = arguments.updates,
                        .threads = threads_of(arguments),
                        .make_model = make_seeded_model};
  if (arguments.shard) {
    const reports::Shard shard = parse_shard(*arguments.shard);
    options.shard = shard.index;
    options.shards = shard.count;
  }
  return publish(arguments, gate::run(gate::read_manifest(arguments.manifest.value()), options));
}

int report_command(const Arguments& arguments) {
  std::vector<reports::GateCase> verdicts;
  verdicts.reserve(arguments.verdicts.size());
  for (const std::string& file : arguments.verdicts) {
    verdicts.push_back({file, false, false, concerning(fmt::format("verdict '{}'", file), [&] {
                          constexpr size_t longest = size_t{1} << 30;
                          const std::string text = read_text_file(file, longest);
                          require_shallow_json(text);
                          return reports::parse_json(text);
                        })});
  }
  return publish(arguments, reports::merge(std::move(verdicts)));
}

}  // namespace lockstep::cli
