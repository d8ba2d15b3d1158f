#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "reports/json.hpp"
#include "reports/levels.hpp"

namespace lockstep::reports {
namespace {

template <typename Value, typename = void>
struct Checked : nlohmann::adl_serializer<Value> {};

// The library would cast any number to an integer, whether or not it fits.
template <std::integral Value>
requires(!std::same_as<Value, bool>) struct Checked<Value, void> : nlohmann::adl_serializer<Value> {
  static void from_json(const auto& json, Value& value) {
    int64_t whole = 0;
    if (json.is_number_integer()) nlohmann::from_json(json, whole);
    if (!json.is_number_integer() || !std::in_range<Value>(whole))
      throw std::runtime_error(fmt::format("{} is no whole number in its range", json.dump()));
    value = static_cast<Value>(whole);
  }
};

using Parsed = nlohmann::basic_json<std::map, std::vector, std::string, bool, int64_t, uint64_t,
                                    double, std::allocator, Checked>;

// Null if it is absent, as newer fields are in an older verdict.
const Parsed& part(const Parsed& json, const char* key) {
  static const Parsed none;
  return json.contains(key) ? json[key] : none;
}

template <typename Value>
void take(const Parsed& json, const char* key, Value& target) {
  if (!part(json, key).is_null()) json[key].get_to(target);
}

template <typename Value>
void take(const Parsed& json, const char* key, std::optional<Value>& target) {
  if (!part(json, key).is_null()) target = json[key].get<Value>();
}

double number(const Parsed& value) {
  return value.is_string() ? std::stod(value.get<std::string>()) : value.get<double>();
}

template <typename Enum, size_t Count>
Enum named(const std::array<const char*, Count>& names, const Parsed& name) {
  const auto found = std::ranges::find(names, name.get<std::string>());
  if (found == names.end())
    throw std::runtime_error(fmt::format("{} is not a known status", name.dump()));
  return static_cast<Enum>(found - names.begin());
}

Setting setting(const Parsed& value) {
  return {value.is_number() ? value.dump() : value.get<std::string>(), value.is_number()};
}

Cause cause(const Parsed& finding) {
  const Parsed& json = finding.at("diagnosis");
  Cause read{finding.at("cause"), json.at("summary"), json.at("evidence"), json.at("advice"), {}};
  if (const Parsed& fitted = part(json, "parameter"); !fitted.is_null()) {
    read.parameter = {fitted.at("name"), setting(fitted.at("value")), {}};
    if (!fitted.at("model_value").is_null())
      read.parameter->own = setting(fitted.at("model_value"));
  }
  return read;
}

Pattern pattern(const Parsed& json) {
  Pattern read;
  for (const Parsed& pair : part(json, "positions"))
    read.positions.push_back({pair.at(0), pair.at(1)});
  for (const Parsed& pair : part(json, "columns")) read.columns.push_back({pair.at(0), pair.at(1)});
  take(json, "width", read.width);
  take(json, "phase", read.phase);
  take(json, "values", read.values);
  take(json, "factor", read.factor);
  return read;
}

SiteDetail detail(const Parsed& json) {
  SiteDetail read{json.at("heads"), json.at("bins"), json.at("levels"), {}, {}};
  if (read.bins == 0 || read.bins > read.levels.size() ||
      read.levels.size() / read.bins != std::max<size_t>(read.heads, 1) ||
      read.levels.size() % read.bins != 0 ||
      read.levels.find_first_not_of(level_digits) != std::string::npos) {
    throw std::runtime_error("a site's levels are damaged");
  }
  for (const Parsed& one : json.at("worst"))
    read.worst.push_back({one.at("position"), one.at("head"), one.at("column"),
                          number(one.at("expected")), number(one.at("actual")), one.at("ratio")});
  for (const Parsed& one : json.at("attention"))
    read.pictures.push_back(
        {one.at("head"), one.at("rows"), one.at("keys"), one.at("expected"), one.at("actual")});
  return read;
}

Sweep sweep(const Parsed& json) {
  Sweep read{json.at("models"), json.at("sizes"), json.at("runs"), json.at("rows"), {}};
  for (const Parsed& one : json.at("failures"))
    read.failures.push_back({one.at("model"), one.at("rows"), one.at("context")});
  return read;
}

void read_run(const Parsed& json, Verdict& read) {
  const Parsed& run = json.at("run");
  take(run, "model", read.model);
  take(run, "candidate", read.candidate);
  take(run, "injected", read.injected);
  take(run, "rows", read.rows);
  take(run, "steps", read.steps);
  take(run, "products", read.products);
  if (const Parsed& used = json.at("numerics"); !used.empty()) {
    read.numerics = {used.at("precision"), used.at("kv"), used.at("attention"), used.at("source")};
    take(used, "profile", read.numerics->profile);
    take(used, "declared", read.numerics->declared);
  }
  for (const Parsed& one : part(json, "tokens")) {
    read.tokens.push_back({one.at("position"), one.at("id"), {}});
    take(one, "text", read.tokens.back().text);
  }
}

void read_drift(const Parsed& json, Verdict& read) {
  for (const Parsed& one : json.at("layers"))
    read.layer_drift.push_back({one.at("layer"), one.at("relative")});
  const Parsed& logits = json.at("logits");
  if (logits.is_null()) return;
  const double share = std::clamp(logits.at("top1_agreement").get<double>(), 0.0, 1.0);
  const double same = std::round(share * static_cast<double>(logits.at("rows").get<size_t>()));
  read.logit_drift = {logits.at("rows"),    static_cast<size_t>(same), logits.at("relative"),
                      logits.at("max_abs"), logits.at("kl_mean"),      logits.at("kl_max")};
}

// The map of sites has one cell for each, and is drawn from left to right.
void require_rising_layers(const std::vector<SiteResult>& sites) {
  std::map<int, int> first_free;
  for (const SiteResult& site : sites) {
    const int layer = site.place.layer.value_or(0);
    if (layer < std::exchange(first_free[site.place.order], layer + 1))
      throw std::runtime_error(fmt::format("'{}' is repeated or out of order", site.place.path()));
  }
}

struct Reader {
  const std::function<int(const std::string&)>& order_of;

  Place place(const Parsed& layer, const std::string& site) const {
    constexpr int most_layers = 1 << 12;
    if (!layer.is_null() && (layer < 0 || layer >= most_layers))
      throw std::runtime_error("a layer is out of range");
    return {layer.is_null() ? std::nullopt : std::optional<int>(layer), site, order_of(site)};
  }

  Place place(const std::string& path) const {
    const size_t last = path.rfind('/');
    return place(
        last == std::string::npos ? Parsed() : Parsed(std::stoi(path.substr(path.find('/') + 1))),
        path.substr(last + 1));
  }

  Finding finding(const Parsed& json) const {
    Finding read;
    read.place = place(json.at("layer"), json.at("site"));
    if (!json.at("after_site").is_null())
      read.after = place(json.at("after_layer"), json.at("after_site"));
    take(json, "method", read.method);
    take(json, "heads", read.heads);
    read.head_count = read.heads.empty() ? 0 : read.heads.back() + 1;
    take(json, "head_count", read.head_count);
    take(json, "sequence", read.sequence);
    take(json, "position", read.position);
    take(json, "step", read.step);
    take(json, "token", read.token);
    take(json, "token_text", read.token_text);
    take(json, "head", read.head);
    take(json, "column", read.column);
    read.expected = number(json.at("expected"));
    read.actual = number(json.at("actual"));
    take(json, "limit", read.limit);
    take(json, "noise", read.noise);
    take(json, "ratio", read.ratio);
    take(json, "wrong_rows", read.wrong_rows);
    take(json, "rows", read.rows);
    take(json, "pooled", read.is_pooled);
    take(json, "candidates", read.candidates);
    if (!json.at("cause").is_null()) read.cause = cause(json);
    if (!part(json, "pattern").is_null()) read.pattern = pattern(json["pattern"]);
    return read;
  }

  SiteResult site(const Parsed& json) const {
    SiteResult read{place(json.at("layer"), json.at("site")),
                    named<SiteStatus>(status_names, json.at("status"))};
    take(json, "ratio", read.ratio);
    take(json, "sensitivity", read.sensitivity);
    if (json.contains("detail")) read.detail = detail(json["detail"]);
    return read;
  }

  Bisection bisection(const Parsed& json) const {
    Bisection read{
        json.at("original_rows"), json.at("trials"), json.at("tokens"), json.at("steps"), {}};
    if (const Parsed& blame = json.at("blame"); !blame.is_null()) {
      read.blame = {{},
                    blame.at("showed"),
                    blame.at("recovers"),
                    blame.at("drift_before"),
                    blame.at("drift_after")};
      for (const Parsed& path : blame.at("replaced"))
        read.blame->replaced.push_back(place(path.get<std::string>()));
    }
    return read;
  }

  Gate gate(const Parsed& json) const {
    constexpr size_t most_shards = 100'000;
    Gate read{"", "", json.at("shard"), json.at("shards"), {}, json.at("updates")};
    if (read.shard == 0 || read.shard > read.shards || read.shards > most_shards)
      throw std::runtime_error("its shard is out of range");
    take(json, "manifest", read.manifest);
    take(json, "manifest_id", read.manifest_id);
    for (const Parsed& one : json.at("cases")) {
      if (one.at("result").contains("gate")) throw std::runtime_error("a case holds a gate");
      read.cases.push_back(
          {one.at("name"), one.at("skipped"), one.at("may_be_skipped"), verdict(one.at("result"))});
    }
    return read;
  }

  Verdict verdict(const Parsed& json) const {
    if (json.at("schema") != 1)
      throw std::runtime_error(
          fmt::format("schema {} is not supported; this release reads 1", json["schema"].dump()));
    Verdict read;
    read.outcome = named<Outcome>(outcome_names, json.at("verdict"));
    take(part(json, "error"), "message", read.error);
    take(json, "method", read.method);
    take(json.at("coverage"), "reaches_logits", read.reaches_logits);
    take(json.at("coverage"), "rows", read.judged_rows);
    take(json, "warnings", read.warnings);
    take(json, "notes", read.notes);
    read_run(json, read);
    read_drift(json.at("drift"), read);
    for (const Parsed& one : json.at("findings")) read.findings.push_back(finding(one));
    if (read.findings.empty() == (read.outcome == Outcome::Diverged))
      throw std::runtime_error("its findings contradict its verdict");
    for (const Parsed& one : json.at("sites")) read.sites.push_back(site(one));
    require_rising_layers(read.sites);
    for (const Parsed& one : part(json, "invariants")) {
      read.invariants.push_back({one.at("name"), one.value("claim", ""), one.at("method"), {}});
      if (!one.at("first").is_null()) read.invariants.back().first = finding(one.at("first"));
    }
    if (json.contains("bisect")) read.bisection = bisection(json["bisect"]);
    if (json.contains("sweep")) read.sweep = sweep(json["sweep"]);
    if (json.contains("gate")) read.gate = gate(json["gate"]);
    return read;
  }
};

}  // namespace

Verdict parse_json(const std::string& text,
                   const std::function<int(const std::string&)>& order_of) {
  try {
    return Reader{order_of}.verdict(Parsed::parse(text));
  } catch (const Parsed::exception& error) {
    const std::string_view message = error.what();
    throw std::runtime_error(
        fmt::format("not a verdict that --json wrote:{}", message.substr(message.find(' '))));
  } catch (const std::logic_error&) {  // from stod and stoi, whose messages are only their names
    throw std::runtime_error("not a verdict that --json wrote: a value or a layer is no number");
  }
}

}  // namespace lockstep::reports
