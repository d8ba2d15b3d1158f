#include "model/safetensors.hpp"

#include <algorithm>
#include <set>

#include "base/json_file.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr size_t largest_header = 100'000'000;  // the format's own limit

void add_tensor(TensorStore& store, const std::string& name, const Json& entry,
                std::span<const std::byte> data) {
  StoredTensor tensor{field<std::string>(entry, "dtype"), nullptr,
                      field<std::vector<size_t>>(entry, "shape")};
  const auto type =
      std::ranges::find(weight_types, tensor.type_name, &WeightTypeInfo::safetensors_name);
  if (type != weight_types.end() && !tensor.type_name.empty()) tensor.type = &*type;
  const auto offsets = field<std::vector<size_t>>(entry, "data_offsets");
  if (offsets.size() != 2) throw Error("tensor '{}' needs two data offsets", name);
  const size_t bytes = store.add(name, std::move(tensor), data, offsets[0]);
  if (bytes != 0 && offsets[0] + bytes != offsets[1]) {
    throw Error("the offsets of tensor '{}' do not match its shape", name);
  }
}

void read_shard(const fs::path& path, TensorStore& store) {
  const MappedFile file(path);
  file.reject_placeholder();
  const size_t prefix = sizeof(uint64_t);
  if (file.bytes().size() < prefix) throw Error("the file is truncated: it has no header");
  const auto header_size = load_unaligned<uint64_t>(file.bytes().data());
  if (header_size > largest_header) throw Error("not a safetensors file");
  if (header_size > file.bytes().size() - prefix) {
    throw Error("the file is truncated: its header runs past its end");
  }
  const Json header = parse_json_object(file.text().substr(prefix, header_size));
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") {
      store.is_saved_by_mlx = has_field(entry, "format") && entry["format"] == "mlx";
    } else {
      add_tensor(store, name, entry, file.bytes().subspan(prefix + header_size));
    }
  }
  store.files.push_back(file);
}

std::set<std::string> shard_names(const fs::path& folder) {
  const std::string single = "model.safetensors";
  const std::string index = single + ".index.json";
  if (fs::exists(folder / single)) return {single};
  if (!fs::exists(folder / index)) {
    const bool pickled = fs::exists(folder / "pytorch_model.bin") ||
                         fs::exists(folder / "pytorch_model.bin.index.json");
    throw Error("{}", pickled ? "only pytorch_model.bin is here; save the model as safetensors"
                              : "the folder has no model.safetensors and no index of shards");
  }
  return concerning(index, [&] {
    using WeightMap = std::map<std::string, std::string>;
    std::set<std::string> names;
    for (const auto& [tensor, shard] :
         field<WeightMap>(read_json_object(folder / index), "weight_map")) {
      const fs::path relative = fs::path(shard).lexically_normal();
      if (relative.empty() || relative.is_absolute() || *relative.begin() == "..") {
        throw Error("shard '{}' is outside the model's folder", shard);
      }
      names.insert(relative.string());
    }
    return names;
  });
}

}  // namespace

TensorStore read_safetensors_file(const fs::path& file) {
  TensorStore store;
  read_shard(file, store);
  return store;
}

TensorStore read_safetensors_folder(const fs::path& folder) {
  TensorStore store;
  for (const std::string& name : shard_names(folder)) {
    concerning(name, [&] { read_shard(folder / name, store); });
  }
  return store;
}

}  // namespace lockstep
