#include "model/gguf_file.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/error.hpp"

namespace lockstep {
namespace {

static_assert(std::endian::native == std::endian::little, "model files are read in place");

constexpr size_t most_entries = 1U << 16;
constexpr size_t most_dimensions = 4;
constexpr size_t longest_list = 1U << 24;
constexpr size_t longest_name = 1U << 10;

class Cursor {
 public:
  explicit Cursor(std::span<const std::byte> bytes) : rest_(bytes) {}

  std::span<const std::byte> rest() const { return rest_; }

  const std::byte* take(size_t size) {
    if (size > rest_.size()) throw Error("the file is truncated: its header runs past its end");
    const std::byte* start = rest_.data();
    rest_ = rest_.subspan(size);
    return start;
  }

  template <typename Value>
  Value read() {
    return load_unaligned<Value>(take(sizeof(Value)));
  }

  std::string_view read_text() {
    const auto size = read<uint64_t>();
    return {reinterpret_cast<const char*>(take(size)), size};
  }

  std::string_view read_name() {
    const std::string_view name = read_text();
    if (name.size() > longest_name)
      throw Error("a name has {} bytes; the limit is {}", name.size(), longest_name);
    return name;
  }

  double read_number(GgufType type) {
    switch (type) {
      case GgufType::Bool:
      case GgufType::U8: return read<uint8_t>();
      case GgufType::I8: return read<int8_t>();
      case GgufType::U16: return read<uint16_t>();
      case GgufType::I16: return read<int16_t>();
      case GgufType::U32: return read<uint32_t>();
      case GgufType::I32: return read<int32_t>();
      case GgufType::F32: return read<float>();
      case GgufType::U64: return static_cast<double>(read<uint64_t>());
      case GgufType::I64: return static_cast<double>(read<int64_t>());
      case GgufType::F64: return read<double>();
      default: throw Error("metadata of type {} cannot be read", static_cast<uint32_t>(type));
    }
  }

 private:
  std::span<const std::byte> rest_;
};

GgufMetadata::Value read_value(Cursor& cursor) {
  GgufMetadata::Value value{cursor.read<GgufType>(), false, 1, {}};
  if (value.type == GgufType::Array) {
    value.is_array = true;
    value.type = cursor.read<GgufType>();
    value.count = cursor.read<uint64_t>();
    if (value.count > longest_list)
      throw Error("a list has {} entries; the limit is {}", value.count, longest_list);
  }
  const auto start = cursor.rest();
  for (size_t i = 0; i < value.count; ++i) {
    if (value.type == GgufType::String) {
      cursor.read_text();
    } else {
      cursor.read_number(value.type);
    }
  }
  value.bytes = start.first(start.size() - cursor.rest().size());
  return value;
}

// So that a refusal can name the type as its users know it.
std::string ggml_type_name(uint32_t id) {
  static const std::map<uint32_t, std::string> names = {
      {9, "Q8_1"}, {15, "Q8_K"}, {24, "I8"}, {25, "I16"}, {26, "I32"}, {27, "I64"}, {28, "F64"}};
  const auto found = names.find(id);
  return found == names.end() ? fmt::format("number {}", id) : found->second;
}

struct TensorEntry {
  std::string name;
  StoredTensor tensor;
  size_t offset = 0;
};

TensorEntry read_tensor_entry(Cursor& cursor) {
  TensorEntry entry{std::string(cursor.read_name()), {}};
  const auto dimensions = cursor.read<uint32_t>();
  if (dimensions > most_dimensions) {
    throw Error("tensor '{}' has {} dimensions", entry.name, dimensions);
  }
  // GGUF lists the innermost dimension first.
  for (size_t i = 0; i < dimensions; ++i) {
    entry.tensor.shape.insert(entry.tensor.shape.begin(), cursor.read<uint64_t>());
  }
  const auto id = cursor.read<uint32_t>();
  const auto type = std::ranges::find(weight_types, id, &WeightTypeInfo::gguf_id);
  entry.tensor.type = type == weight_types.end() ? nullptr : &*type;
  entry.tensor.type_name = type == weight_types.end() ? ggml_type_name(id) : type->name;
  entry.offset = cursor.read<uint64_t>();
  return entry;
}

void read_signature(const MappedFile& file, Cursor& cursor) {
  file.reject_placeholder();
  if (!file.text().starts_with("GGUF")) throw Error("not a GGUF file: it does not start with GGUF");
  cursor.take(4);
  const auto version = cursor.read<uint32_t>();
  if (version > 0xFFFF) throw Error("big-endian GGUF files are not supported");
  if (version != 2 && version != 3) throw Error("GGUF version {} is not supported", version);
}

template <typename Item>
std::optional<Item> only(const std::vector<Item>& items, std::string_view key) {
  if (items.size() > 1) throw Error("'{}' is a list; only a single value is supported", key);
  return items.empty() ? std::nullopt : std::optional(items.front());
}

}  // namespace

std::vector<std::string> GgufMetadata::keys() const {
  std::vector<std::string> keys;
  keys.reserve(values_.size());
  for (const auto& [key, value] : values_) keys.push_back(key);
  return keys;
}

std::vector<double> GgufMetadata::numbers(std::string_view key) const {
  const auto found = values_.find(key);
  if (found == values_.end()) return {};
  const Value& value = found->second;
  if (value.type == GgufType::String) throw Error("'{}' is text where a number is needed", key);
  Cursor cursor(value.bytes);
  std::vector<double> numbers(value.count);
  for (double& number : numbers) number = cursor.read_number(value.type);
  return numbers;
}

std::vector<std::string_view> GgufMetadata::texts(std::string_view key) const {
  const auto found = values_.find(key);
  if (found == values_.end()) return {};
  const Value& value = found->second;
  if (value.type != GgufType::String) throw Error("'{}' is a number where text is needed", key);
  Cursor cursor(value.bytes);
  std::vector<std::string_view> texts(value.count);
  for (std::string_view& text : texts) text = cursor.read_text();
  return texts;
}

bool GgufMetadata::holds_only(std::string_view key, double number) const {
  const auto found = values_.find(key);
  return found != values_.end() && found->second.type != GgufType::String &&
         std::ranges::all_of(numbers(key), [&](double held) { return held == number; });
}

std::optional<double> GgufMetadata::number(std::string_view key) const {
  return only(numbers(key), key);
}

std::optional<std::string_view> GgufMetadata::text(std::string_view key) const {
  return only(texts(key), key);
}

std::optional<size_t> GgufMetadata::count(std::string_view key) const {
  const auto value = number(key);
  if (!value) return std::nullopt;
  if (*value < 0 || *value > UINT32_MAX || *value != std::floor(*value)) {
    throw Error("'{}' is {}, which is not a count", key, *value);
  }
  return static_cast<size_t>(*value);
}

GgufMetadata read_gguf(const std::filesystem::path& path, TensorStore& store) {
  const MappedFile file(path);
  Cursor cursor(file.bytes());
  read_signature(file, cursor);
  const auto tensor_count = cursor.read<uint64_t>();
  const auto value_count = cursor.read<uint64_t>();
  if (tensor_count > most_entries || value_count > most_entries) {
    throw Error("the header lists {} tensors and {} keys; the limit for each is {}", tensor_count,
                value_count, most_entries);
  }

  std::map<std::string, GgufMetadata::Value, std::less<>> values;
  for (size_t i = 0; i < value_count; ++i) {
    const std::string_view key = cursor.read_name();
    if (!values.emplace(key, read_value(cursor)).second) throw Error("key '{}' occurs twice", key);
  }
  GgufMetadata metadata(file, std::move(values));

  std::vector<TensorEntry> entries(tensor_count);
  for (TensorEntry& entry : entries) entry = read_tensor_entry(cursor);

  const size_t alignment = metadata.count("general.alignment").value_or(gguf_default_alignment);
  if (!std::has_single_bit(alignment)) throw Error("general.alignment is {}", alignment);
  const size_t header_size = file.bytes().size() - cursor.rest().size();
  if (!entries.empty()) cursor.take((alignment - header_size % alignment) % alignment);
  for (TensorEntry& entry : entries) {
    store.add(entry.name, std::move(entry.tensor), cursor.rest(), entry.offset);
  }
  store.files.push_back(file);
  return metadata;
}

}  // namespace lockstep
