#include "base/error.hpp"
#include "harness/cli/commands.hpp"
#include "harness/cli/given_trace.hpp"
#include "harness/cli/output.hpp"
#include "harness/cli/protect.hpp"
#include "harness/run/open_trace.hpp"
#include "harness/trace/dump_writer.hpp"
#include "harness/trace/seal.hpp"
#include "harness/trace/writer.hpp"
#include "reports/wording.hpp"

namespace lockstep::cli {

int export_command(const Arguments& arguments) {
  const std::filesystem::path output = arguments.output.value();
  protect_inputs(arguments, output);
  const std::filesystem::path input = arguments.trace.value();
  const auto trace = open_paired(input, arguments, [&] {
    return arguments.model ? open_trace(input, AnyModel(*arguments.model, arguments.model_options))
                           : open_trace(input);
  });
  // A copy must not look sounder than its source.
  if (!trace->gaps.empty()) throw Error("trace '{}': {}", trace->name, trace->gaps.front());
  trace->info.altered = fmt::format("{}", fmt::join(find_altered(*trace), "\n"));
  if (output.extension() == ".h5" || output.extension() == ".hdf5") {
    save_trace(*trace, trace->info, output, {arguments.float64, arguments.compressed});
  } else {
    if (arguments.compressed) throw Error("--compress needs an output that ends in .h5");
    save_dump_folder(*trace, output, arguments.float64);
    if (!trace->drift.empty()) complain("warning: a dump folder does not keep a golden's limits");
  }
  fmt::print("Wrote {}: {} of {}\n", reports::printable(output.string()),
             reports::counted(trace->sites.size(), "site"),
             reports::counted(trace->timeline.size(), "token"));
  return 0;
}

}  // namespace lockstep::cli
