#include "engine/model/error.hpp"
#include "harness/cli/commands.hpp"
#include "harness/cli/output.hpp"
#include "harness/trace/writer.hpp"
#include "reports/wording.hpp"

namespace lockstep::cli {

int export_command(const Arguments& arguments) {
  const std::filesystem::path output = arguments.output.value();
  protect_inputs(arguments, output);
  if (output.extension() != ".h5") throw Error("export writes HDF5; name a file that ends in .h5");
  const auto trace =
      open_trace(arguments.trace.value(),
                 arguments.model ? shapes_of(Model(*arguments.model)) : KnownShapes());
  save_trace(*trace, trace->info, output, arguments.float64);
  fmt::print("Wrote {}: {} of {}\n", reports::printable(output.string()),
             reports::counted(trace->sites.size(), "site"),
             reports::counted(trace->timeline.size(), "token"));
  return 0;
}

}  // namespace lockstep::cli
