#include "reference/import/program_reader.hpp"

#include "base/named.hpp"

namespace lockstep::reference {
namespace {

// JSON has no numbers for these.
constexpr auto named_values =
    std::to_array<Choice<double>>({{"inf", HUGE_VAL}, {"-inf", -HUGE_VAL}, {"nan", NAN}});

Buffer read_buffer(const Json& entry) {
  Buffer buffer{field<size_t>(entry, "size"),
                read_dtype(entry),
                {},
                index_in(entry, "input", SIZE_MAX),
                index_in(entry, "weight", SIZE_MAX)};
  if (!has_field(entry, "values")) return buffer;
  for (const Json& value : list_in(entry, "values")) {
    if (!value.is_number() && !value.is_string()) throw Error("'values' must hold numbers");
    buffer.values.push_back(
        value.is_number() ? value.get<double>()
                          : require_named(named_values, value.get<std::string>(), "value").value);
  }
  return buffer;
}

ProgramStep read_step(const Json& entry) {
  ProgramStep step{&require_named(primitives(), field<std::string>(entry, "op"), "primitive"),
                   field<std::vector<size_t>>(entry, "shape"),
                   {}};
  for (const auto& numbers : field<std::vector<std::vector<size_t>>>(entry, "views")) {
    if (numbers.size() < 4) throw Error("a view needs a buffer, an offset, a length and strides");
    step.views.push_back(
        {numbers[0], numbers[1], numbers[2], {numbers.begin() + 3, numbers.end()}});
  }
  return step;
}

}  // namespace

Dtype read_dtype(const Json& entry) {
  constexpr auto dtypes = std::to_array<Choice<Dtype>>({{"engine", Dtype::OfEngine},
                                                        {"f64", Dtype::F64},
                                                        {"f32", Dtype::F32},
                                                        {"f16", Dtype::F16},
                                                        {"bf16", Dtype::Bf16},
                                                        {"e4m3", Dtype::E4m3},
                                                        {"e5m2", Dtype::E5m2},
                                                        {"integer", Dtype::Integer}});
  return require_named(dtypes, field<std::string>(entry, "dtype"), "dtype").value;
}

const Json& list_in(const Json& object, const std::string& key) {
  if (!has_field(object, key) || !object[key].is_array()) throw Error("'{}' must be a list", key);
  return object[key];
}

std::optional<size_t> index_in(const Json& object, const std::string& key, size_t count) {
  if (!has_field(object, key)) return std::nullopt;
  const auto index = field<size_t>(object, key);
  if (index >= count) throw Error("'{}' is {}, and must be below {}", key, index, count);
  return index;
}

Program read_program(const Json& entry) {
  std::vector<Buffer> buffers;
  for (const Json& buffer : list_in(entry, "buffers")) buffers.push_back(read_buffer(buffer));
  std::vector<ProgramStep> steps;
  for (const Json& step : list_in(entry, "steps")) steps.push_back(read_step(step));
  std::optional<TileAxis> tiles;
  if (has_field(entry, "tiles"))
    tiles = {field<size_t>(entry["tiles"], "count"), field<size_t>(entry["tiles"], "stride"),
             field<size_t>(entry["tiles"], "lane")};
  return {field<size_t>(entry, "length"), std::move(buffers), std::move(steps), entry.dump(),
          tiles};
}

}  // namespace lockstep::reference
