#include <cmath>

#include "base/error.hpp"
#include "base/text.hpp"
#include "harness/cli/commands.hpp"
#include "harness/cli/given_trace.hpp"
#include "harness/run/open_trace.hpp"
#include "harness/trace/site_map.hpp"
#include "reports/wording.hpp"

namespace lockstep::cli {
namespace {

struct Statistics {
  double lowest = INFINITY;
  double highest = -INFINITY;
  double sum = 0;
  double squares = 0;
  size_t finite = 0;
  size_t nans = 0;
  size_t infinities = 0;

  double mean() const { return sum / static_cast<double>(finite); }
  double rms() const { return std::sqrt(squares / static_cast<double>(finite)); }
};

Statistics measure(const Trace& trace, Site site) {
  const StoredSite& stored = trace.sites.at(site);
  Statistics all;
  for (const RowRange part : stored.rows.parts(stored.shape.cols())) {
    for (const double value : trace.read(site, part).values) {
      if (!std::isfinite(value)) {
        ++(std::isnan(value) ? all.nans : all.infinities);
        continue;
      }
      all.lowest = std::min(all.lowest, value);
      all.highest = std::max(all.highest, value);
      all.sum += value;
      all.squares += value * value;
      ++all.finite;
    }
  }
  return all;
}

void print_table(const Trace& trace, const std::vector<Site>& sites) {
  constexpr std::string_view columns = "{:<28}{:<18}{:>11.4}{:>11.4}{:>11.4}{:>11.4}{:>7}{:>7}\n";
  fmt::print(columns, "site", "shape", "min", "max", "mean", "rms", "nan", "inf");
  for (const Site site : sites) {
    const auto& [shape, rows, stream] = trace.sites.at(site);
    const std::string heads = shape.heads > 0 ? fmt::format("{} x ", shape.heads) : "";
    const Statistics all = measure(trace, site);
    fmt::print(columns, site.path(), fmt::format("{} x {}{}", rows.size(), heads, shape.width),
               all.lowest, all.highest, all.mean(), all.rms(), all.nans, all.infinities);
  }
}

void print_pairs(const Trace& trace) {
  const SiteMap map = SiteMap::parse(trace.info.map);
  fmt::print("\n{:<39} {}\n", "site", "paired with");
  for (const Site site : trace.sites_in_order()) {
    if (map.sources.contains(site))
      fmt::print("{:<39} {}\n", site.path(), reports::printable(map.sources.at(site).text()));
  }
  for (const std::string& tensor : map.unpaired)
    fmt::print("{:<39} {}\n", "(none)", reports::printable(tensor));
}

void list(const Trace& trace) {
  fmt::print("{:<17}{}\n", "format_version", trace_format_version);
  for (const TraceAttribute& attribute : trace_attributes) {
    const std::string& text = trace.info.*attribute.member;
    if (!text.empty() && attribute.member != &TraceInfo::sites &&
        attribute.member != &TraceInfo::map)
      fmt::print("{:<17}{}\n", attribute.name, reports::printable(text));
  }
  fmt::print("{:<17}{} in steps of {}\n\n", "tokens", trace.timeline.size(),
             reports::step_sizes(trace.timeline.step_sizes()));
  print_table(trace, trace.sites_in_order());
  if (!trace.info.map.empty()) print_pairs(trace);
}

// The part of `count` things that `text` chooses, or else the first `shown`.
RowRange chosen(const std::string& text, std::string_view what, size_t count, size_t shown) {
  if (text.empty()) return {0, std::min(count, shown)};
  const auto [first, last] = parse_range(text, what);
  if (first >= count) throw Error("there is no {} {}; the last is {}", what, first, count - 1);
  return {first, std::min(last + 1, count)};
}

void print_rows(const Trace& trace, const Arguments& arguments) {
  constexpr std::string_view columns = "{:>7}{:>10}{:>10}{:>7}{:>10}\n";
  const RowRange rows = chosen(arguments.shown_rows, "row", trace.timeline.size(), SIZE_MAX);
  fmt::print(columns, "row", "token", "position", "step", "sequence");
  for (size_t row = rows.begin; row < rows.end; ++row) {
    const RowInfo& info = trace.timeline[row];
    fmt::print(columns, row, info.token, info.position, info.step, info.sequence);
  }
}

void print_slice(const Trace& trace, Site site, const Arguments& arguments) {
  const auto& [shape, held, stream] = trace.sites.at(site);
  const RowRange heads = chosen(arguments.shown_heads, "head", std::max<size_t>(shape.heads, 1), 2);
  const RowRange columns = chosen(arguments.shown_columns, "column", shape.width, 6);
  RowRange rows = chosen(arguments.shown_rows, "row", trace.timeline.size(), 6);
  if (arguments.shown_rows.empty())
    rows = {held.runs()[0].begin, held.runs()[0].begin + rows.size()};

  print_table(trace, {site});
  fmt::print("\n{:>5}{:>10}{:>6}", "row", "position", shape.heads > 0 ? "head" : "");
  for (size_t column = columns.begin; column < columns.end; ++column)
    fmt::print("{:>14}", fmt::format("[{}]", column));
  for (const RowRange part : held.intersect(RowSet(rows)).parts(shape.cols())) {
    const Matrix values = trace.read(site, part);
    for (size_t row = part.begin; row < part.end; ++row) {
      for (size_t head = heads.begin; head < heads.end; ++head) {
        fmt::print(
            "\n{:>5}{:>10}{:>6}{:>14.7g}", row, trace.timeline[row].position,
            shape.heads > 0 ? std::to_string(head) : "",
            fmt::join(values[row].subspan(head * shape.width + columns.begin, columns.size()), ""));
      }
    }
  }
  fmt::print("\n");
}

}  // namespace

int show_command(const Arguments& arguments) {
  const auto trace = open_paired(arguments.trace.value(), arguments, [&] {
    return arguments.model
               ? open_trace(*arguments.trace, AnyModel(*arguments.model, arguments.model_options))
               : open_trace(*arguments.trace);
  });
  if (!arguments.site) {
    list(*trace);
  } else if (const Site site = sites_of(*trace).parse(*arguments.site); site.name.is_input()) {
    print_rows(*trace, arguments);
  } else if (trace->sites.contains(site)) {
    print_slice(*trace, site, arguments);
  } else {
    throw Error("trace '{}' does not hold '{}'", trace->name, site.path());
  }
  return 0;
}

}  // namespace lockstep::cli
