#include "reference/import/ggml/listing.hpp"

#include "model/config.hpp"
#include "reference/import/program_reader.hpp"
#include "reference/tensor/extents.hpp"

namespace lockstep::reference::ggml {
namespace {

Extents extents_in(const Json& object, const std::string& key) {
  const auto numbers = field<std::vector<size_t>>(object, key);
  if (numbers.size() != 4) throw Error("'{}' must have 4 numbers", key);
  return {numbers[0], numbers[1], numbers[2], numbers[3]};
}

Source read_source(const Json& json, const std::vector<Entry>& earlier) {
  const auto entry = index_in(json, "node", earlier.size());
  if (!entry) throw Error("'node' is missing");
  const Source source{
      *entry,
      {field<size_t>(json, "offset"), extents_in(json, "shape"), extents_in(json, "strides")}};
  require_within(count_of(earlier[*entry].shape), source.view.offset, source.view.shape,
                 source.view.strides);
  return source;
}

Entry read_entry(const Json& json, const std::vector<Entry>& earlier) {
  constexpr size_t most_settings = 16;
  Entry entry{.op = field<std::string>(json, "op"),
              .name = field<std::string>(json, "name"),
              .shape = extents_in(json, "shape"),
              .settings = field(json, "settings", std::vector<int32_t>()),
              .sources = {},
              .layer = index_in(json, "layer", most_layers),
              .site = field<std::string>(json, "site", ""),
              .holds = field<std::string>(json, "holds", ""),
              .by_position = field(json, "by_position", std::vector<double>())};
  count_of(entry.shape);
  entry.settings.resize(most_settings);
  for (const Json& source : list_in(json, "sources")) {
    entry.sources.push_back(source.is_null() ? std::nullopt
                                             : std::optional(read_source(source, earlier)));
  }
  return entry;
}

}  // namespace

std::vector<Entry> read_listing(const Json& file) {
  constexpr size_t format_version = 1;
  if (!has_field(file, "format") || file["format"] != format_name)
    throw Error("this is no graph of a GGUF file; lockstep-llama writes one into its dump");
  if (const auto version = field<size_t>(file, "version"); version != format_version) {
    throw Error("format version {} is not supported; this release reads {}", version,
                format_version);
  }
  std::vector<Entry> entries;
  for (const Json& json : list_in(file, "nodes")) {
    entries.push_back(concerning(fmt::format("node {}", entries.size()),
                                 [&] { return read_entry(json, entries); }));
  }
  if (entries.empty() || entries.back().site != "logits")
    throw Error("its last node must give the logits");
  return entries;
}

}  // namespace lockstep::reference::ggml
