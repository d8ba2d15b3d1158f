#include "harness/commands/shard.hpp"

#include <fmt/ranges.h>

#include "base/checksum.hpp"
#include "harness/trace/seal.hpp"

namespace lockstep {

std::string job_id(const Trace& trace, const AnyModel& model, const JudgeOptions& options) {
  const SiteFilter& filter = options.filter;
  const Numerics numerics = resolve_numerics(trace, options).numerics;
  Checksum checksum;
  for (const std::string& part :
       {std::string(LOCKSTEP_VERSION), content_id(trace), model.architecture_id(),
        model.weights_id(), model.origin().id, numerics_details(numerics),
        fmt::format("{} {} {} {}", info(numerics.precision).name, numerics.cache.name(),
                    options.qk_order ? name_of(*options.qk_order) : "", options.allow_partial),
        fmt::format("{} {} {}", filter.named_layers(), options.input, options.prompts),
        options.sample ? fmt::format("{} {}", options.sample->count, options.sample->seed) : ""})
    checksum.add(part);
  for (const SiteName name : filter.named_sites()) checksum.add(name.text());
  return checksum.hex();
}

}  // namespace lockstep
