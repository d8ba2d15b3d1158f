#include "harness/commands/preprocessing.hpp"

#include "base/json_file.hpp"
#include "base/python.hpp"
#include "harness/causes/faults.hpp"

namespace lockstep {

void judge_preprocessing(const DumpOfCalls& calls, const Trace& trace, const SourceFiles& files,
                         bool trusts_remote_code, reports::Verdict& verdict) {
  const auto has = [&](const char* name) { return trace.sites.contains({SiteName(name)}); };
  if (files.images.empty() && has("pixel_values"))
    verdict.trusted.emplace_back("the preprocessing of images");
  if (files.audio.empty() && (has("input_features") || has("input_values")))
    verdict.trusted.emplace_back("the preprocessing of audio");
  if (files.empty()) return;

  const Json answer = parse_json_object(
      run_python({.module = "calls.preprocessing",
                  .arguments = {std::filesystem::absolute(calls.model), calls.joined(),
                                trusts_remote_code ? "trusted" : "untrusted"},
                  .input = Json{{"image", files.images}, {"audio", files.audio}}.dump(),
                  .result = "comparison",
                  .packages = "torch transformers pillow soundfile soxr",
                  .limit = std::chrono::hours(1)}));
  ptrdiff_t sites = 0;
  ptrdiff_t findings = 0;
  for (const Json& one : field<std::vector<Json>>(answer, "comparisons")) {
    const reports::Place place{{}, field<std::string>(one, "site")};
    const auto ratio = field<double>(one, "ratio");
    verdict.sites.insert(
        verdict.sites.begin() + sites++,
        {place, ratio > 1 ? reports::SiteStatus::Diverges : reports::SiteStatus::Agrees, ratio});
    if (const auto option = field<std::string>(one, "option"); !option.empty())
      verdict.notes.push_back(
          fmt::format("{} has the size that the processor gives with {}", place.site, option));
    if (ratio <= 1) continue;
    reports::Finding& finding = *verdict.findings.emplace(verdict.findings.begin() + findings++);
    finding.place = place;
    finding.method = "processor";
    finding.ratio = ratio;
    finding.cause = fault_named("preprocessing-differs")
                        .as_cause(field<std::string>(one, "evidence"), NAN, {},
                                  {field<std::string>(one, "fault")});
    verdict.outcome = reports::Outcome::Diverged;
    verdict.sees.reset();
  }
}

}  // namespace lockstep
