#include "harness/trace/seal.hpp"

#include <set>

#include "base/checksum.hpp"
#include "base/json_file.hpp"
#include "base/progress.hpp"
#include "harness/trace/layout.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using Checksums = std::map<std::string, std::string>;  // by path within the dump

std::string checksum_of_file(const fs::path& file) {
  throw_if_interrupted();
  return checksum_of_bytes(MappedFile(file).text());
}

// Any tensor may be left out of a dump. The other files say which rows the tensors have.
bool may_be_deleted(const fs::path& folder, const fs::path& name) {
  const fs::path stem = name.stem();
  if (stem.extension() == ".rows")
    return !fs::exists(folder / name.parent_path() / stem.stem() += name.extension());
  return std::ranges::count(layout::files_of_a_step, stem.string()) == 0;
}

void compare_files(const fs::path& folder, Checksums sealed, Trace& trace) {
  const auto has_choices = [](const fs::path& name) { return name.stem() == "sampled"; };
  const bool sealed_choices =
      std::ranges::any_of(sealed, has_choices, &Checksums::value_type::first);
  std::vector<const StoredPart*> added;
  for (StoredPart& part : trace.parts) {
    if (const auto entry = sealed.extract(part.name)) {
      part.checksum = entry.mapped();
    } else if (sealed_choices || !has_choices(part.name)) {  // a user may add those
      added.push_back(&part);
    }
  }
  std::set<std::string> deleted;
  for (const auto& [name, checksum] : sealed) {
    deleted.insert(checksum);
    if (!may_be_deleted(folder, name)) trace.altered.push_back(name);
  }
  for (const StoredPart* part : added) {
    const bool is_renamed = deleted.contains(checksum_of_file(part->file));
    if (!is_renamed) trace.altered.push_back(part->name);
  }
}

}  // namespace

void read_seal(const fs::path& folder, std::string_view meta, Trace& trace) {
  const Json stated = parse_json_object(meta.empty() ? "{}" : meta);
  if (!fs::exists(folder / layout::seal_file)) {
    if (field(stated, "sealed", false)) trace.altered.emplace_back(layout::seal_file);
    return;
  }
  concerning(layout::seal_file, [&] {
    const Json seal = read_json_object(folder / layout::seal_file);
    // A user may add keys too, and point the dump to a model that has moved.
    for (const auto& [key, value] : field<std::map<std::string, Json>>(seal, "meta")) {
      if (key != "model" && field(stated, key, Json()) != value)
        trace.altered.push_back(fmt::format("'{}' in meta.json", key));
    }
    compare_files(folder, field<Checksums>(seal, "files"), trace);
  });
}

std::vector<std::string> find_altered(const Trace& trace, size_t index, size_t count) {
  std::vector<std::string> names = trace.altered;
  for (const std::string_view name : split(trace.info.altered, "\n")) names.emplace_back(name);
  for (size_t i = index; i < trace.parts.size(); i += count) {
    const auto& [name, file, checksum] = trace.parts[i];
    if (!file.empty() && !checksum.empty() && checksum_of_file(file) != checksum)
      names.push_back(name);
  }
  return names;
}

std::string content_id(const Trace& trace) {
  Checksum all;
  for (const auto& [name, file, checksum] : trace.parts) {
    all.add(name);
    all.add(checksum.empty() ? checksum_of_file(file) : checksum);
  }
  for (const auto& [name, member] : trace_attributes)
    all.add(member == &TraceInfo::model ? "" : trace.info.*member);
  return all.hex();
}

}  // namespace lockstep
