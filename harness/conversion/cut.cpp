#include "harness/conversion/cut.hpp"

#include <numeric>

#include "base/files.hpp"
#include "base/json_file.hpp"
#include "model/header_bytes.hpp"
#include "model/safetensors.hpp"
#include "model/tokenizer/unicode.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// By their new names.
using KeptTensors = std::map<std::string, const StoredTensor*>;

KeptTensors tensors_within(const TensorStore& store, RowRange kept) {
  static const Regex layer_number(
      R"(^(?!.*(?:vis|audio|mtp))(?:.*?\.)??(?:layers|blk|blocks|h)\.\K\d{1,6}(?=\.))");
  KeptTensors tensors;
  for (const auto& [name, tensor] : store.tensors) {
    const auto found = layer_number.matches(name);
    if (found.empty()) {
      tensors[name] = &tensor;
    } else if (const size_t layer = parse_count(found[0], "a layer");
               layer >= kept.begin && layer < kept.end) {
      const auto start = static_cast<size_t>(found[0].data() - name.data());
      tensors[std::string(name).replace(start, found[0].size(),
                                        std::to_string(layer - kept.begin))] = &tensor;
    }
  }
  return tensors;
}

std::string_view bytes_of(const std::string& name, const StoredTensor& tensor, bool is_in_gguf) {
  const size_t values =
      std::reduce(tensor.shape.begin(), tensor.shape.end(), size_t{1}, std::multiplies());
  if (tensor.type == nullptr && is_in_gguf)
    throw Error("tensor '{}' is of type {}, which cannot be copied", name, tensor.type_name);
  // A type of safetensors has its bits in its name, as in I32 or F8_E4M3.
  const size_t digit = tensor.type_name.find_first_of("123456789");
  const size_t bits = tensor.type != nullptr || digit == std::string::npos
                          ? 8
                          : std::stoul(tensor.type_name.substr(digit, 2));
  const size_t size =
      tensor.type != nullptr ? bytes_for(tensor.type->type, values) : values * bits / 8;
  if (size > tensor.bytes_left) throw Error("tensor '{}' runs past the end of its file", name);
  return {reinterpret_cast<const char*>(tensor.data), size};
}

// Returns how many there are.
uint64_t append_settings(std::string& out, const GgufMetadata& metadata, size_t layers,
                         RowRange kept) {
  const std::string family = fmt::format("{}.", metadata.text("general.architecture").value_or(""));
  const auto count = static_cast<uint32_t>(kept.size());
  uint64_t written = 0;
  for (auto [key, value] : metadata.values()) {
    if (key.starts_with("split.") || key == "general.alignment" ||
        key == family + "nextn_predict_layers")
      continue;
    if (key == family + "block_count")
      value = {GgufType::U32, false, 1, std::as_bytes(std::span(&count, 1))};
    if (key.starts_with(family) && value.is_array && value.count == layers &&
        value.type != GgufType::String && key.find(".rope.") == std::string::npos) {
      const size_t size = value.bytes.size() / layers;
      value = {value.type, true, kept.size(),
               value.bytes.subspan(kept.begin * size, kept.size() * size)};
    }
    append_bytes(out, key);
    if (value.is_array) append_bytes(out, GgufType::Array);
    append_bytes(out, value.type);
    if (value.is_array) append_bytes<uint64_t>(out, value.count);
    out.append(reinterpret_cast<const char*>(value.bytes.data()), value.bytes.size());
    ++written;
  }
  return written;
}

void cut_gguf(const fs::path& source, size_t layers, RowRange kept, const fs::path& target) {
  TensorStore store;
  const GgufMetadata metadata = read_gguf_parts(source, store);
  const KeptTensors tensors = tensors_within(store, kept);
  std::string settings;
  std::string header = "GGUF";
  append_bytes<uint32_t>(header, 3);
  append_bytes<uint64_t>(header, tensors.size());
  append_bytes(header, append_settings(settings, metadata, layers, kept));
  header += settings;
  uint64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    const size_t size = bytes_of(name, *tensor, true).size();
    append_bytes(header, name);
    append_bytes(header, static_cast<uint32_t>(tensor->shape.size()));
    for (size_t axis = tensor->shape.size(); axis-- > 0;)
      append_bytes<uint64_t>(header, tensor->shape[axis]);
    append_bytes(header, tensor->type->gguf_id);
    append_bytes(header, offset);
    offset += size + gguf_padding_after(size).size();
  }
  write_file(target, [&](std::ostream& out) {
    out << header << gguf_padding_after(header.size());
    for (const auto& [name, tensor] : tensors) {
      const std::string_view bytes = bytes_of(name, *tensor, true);
      out << bytes << gguf_padding_after(bytes.size());
    }
  });
}

void cut_config(Json& config, size_t layers, RowRange kept) {
  for (auto&& [key, value] : config.items()) {
    if (key == "text_config" && value.is_object()) cut_config(value, layers, kept);
    if (value == layers && (key == "num_hidden_layers" || key == "n_layer" || key == "n_layers" ||
                            key == "num_layers"))
      value = kept.size();
    if (value.is_array() && value.size() == layers && key != "architectures" &&
        !key.ends_with("_id"))
      value = Json(value.begin() + static_cast<ptrdiff_t>(kept.begin),
                   value.begin() + static_cast<ptrdiff_t>(kept.end));
  }
}

void cut_folder(const fs::path& source, size_t layers, RowRange kept, const fs::path& target) {
  fs::create_directory(target);
  for (const fs::path& file : fs::directory_iterator(fs::absolute(source))) {
    const std::string name = file.filename().string();
    const bool has_weights =
        name.find(".safetensors") != std::string::npos || name.starts_with("pytorch_model");
    if (!has_weights && name != "config.json") fs::create_symlink(file, target / name);
  }
  Json config = read_python_json(source / "config.json");
  cut_config(config, layers, kept);
  write_file(target / "config.json", config.dump(2));

  const TensorStore store = read_safetensors_folder(source);
  const KeptTensors tensors = tensors_within(store, kept);
  Json entries = {{"__metadata__", {{"format", store.is_saved_by_mlx ? "mlx" : "pt"}}}};
  size_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    const size_t end = offset + bytes_of(name, *tensor, false).size();
    entries[name] = {
        {"dtype", tensor->type_name}, {"shape", tensor->shape}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  write_file(target / "model.safetensors", [&](std::ostream& out) {
    out << safetensors_header(entries.dump());
    for (const auto& [name, tensor] : tensors) out << bytes_of(name, *tensor, false);
  });
}

}  // namespace

fs::path write_cut(const fs::path& model, size_t layers, RowRange kept, const fs::path& folder) {
  const bool is_a_folder = fs::is_directory(model);
  fs::path target = folder / (is_a_folder ? "cut" : "cut.gguf");
  (is_a_folder ? cut_folder : cut_gguf)(model, layers, kept, target);
  return target;
}

}  // namespace lockstep
