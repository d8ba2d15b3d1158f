#include "reference/formats/adapter.hpp"

#include "model/safetensors.hpp"
#include "model/settings.hpp"
#include "model/tokenizer/unicode.hpp"
#include "reference/formats/checkpoint.hpp"
#include "reference/tensor/extents.hpp"

namespace lockstep::reference {
namespace {

void require_plain_lora(const Json& config) {
  if (const auto type = field<std::string>(config, "peft_type"); type != "LORA")
    throw Error("peft_type '{}' is not supported (supported: LORA)", type);
  constexpr std::string_view reproduced =
      "peft_type lora_alpha alpha_pattern use_rslora use_dora fan_in_fan_out";
  // The tensors that were saved show all of this, and any that the reference lacks is refused.
  constexpr std::string_view in_the_tensors =
      "r rank_pattern target_modules exclude_modules layers_to_transform layers_pattern "
      "modules_to_save bias lora_bias";
  constexpr std::string_view harmless =
      "task_type auto_mapping peft_version base_model_name_or_path revision inference_mode "
      "lora_dropout megatron_config megatron_core runtime_config qalora_group_size eva_config "
      "velora_config loftq_config corda_config merge_weights";
  // Other ways to start, such as PiSSA, take the adapter's first values out of the base's weights.
  constexpr std::string_view leave_the_base =
      R"(init_lora_weights=true init_lora_weights="gaussian" init_lora_weights="eva" )"
      R"(init_lora_weights="orthogonal")";
  require_known_settings(config, {reproduced, in_the_tensors, harmless, leave_the_base});
}

// Pairs of a pattern and its alpha. The first that matches counts, and Json sorts its keys.
auto alphas_in_order(const Json& config, const std::filesystem::path& file) {
  std::vector<std::pair<std::string, double>> pairs;
  if (field(config, "alpha_pattern", Json::object()).empty()) return pairs;
  const auto ordered = nlohmann::ordered_json::parse(MappedFile(file).text());
  for (const auto& entry : ordered["alpha_pattern"].items())
    pairs.emplace_back(entry.key(), field<double>(config["alpha_pattern"], entry.key()));
  return pairs;
}

CodedWeight held_transposed(const CodedWeight& weight) {
  return tabulated(weight.cols, weight.rows,
                   [values = std::make_shared<Matrix>(weight.decode({0, weight.rows}))](
                       size_t row, size_t column) { return (*values)[column][row]; });
}

Matrix merged_rows(const LowRank& update, RowRange rows) {
  Matrix values = update.base.decode(rows);
  const Matrix up = update.up.decode(rows);
  const Matrix down = update.down.decode({0, update.down.rows});
  for (size_t row = rows.begin; row < rows.end; ++row) {
    const auto own = values[row];
    for (size_t r = 0; r < up.cols; ++r) {
      const double share = up[row][r];
      const auto direction = down[r];
      for (size_t i = 0; i < own.size(); ++i) own[i] += share * direction[i];
    }
  }
  return values;
}

// DoRA gives each row a length of its own.
Matrix with_lengths(Matrix values, const std::vector<double>& lengths) {
  for (size_t row = values.rows.begin; row < values.rows.end; ++row) {
    const double factor = lengths[row] / std::sqrt(dot(values[row], values[row]));
    for (double& value : values[row]) value *= factor;
  }
  return values;
}

// In a table it is each column that has a length. Returns the factors that give them these.
std::vector<double> factors_of_columns(const LowRank& update, std::vector<double> lengths) {
  constexpr size_t rows_at_once = 4096;
  std::vector<double> squares(update.base.cols);
  for (size_t first = 0; first < update.base.rows; first += rows_at_once) {
    const Matrix part =
        merged_rows(update, {first, std::min(first + rows_at_once, update.base.rows)});
    for (size_t i = 0; i < part.values.size(); ++i)
      squares[i % part.cols] += part.values[i] * part.values[i];
  }
  for (size_t i = 0; i < lengths.size(); ++i) lengths[i] /= std::sqrt(squares[i]);
  return lengths;
}

}  // namespace

Adapter::Adapter(const std::filesystem::path& folder)
    : subject_(fmt::format("adapter '{}'", folder.string())) {
  concerning(subject_, [&] {
    if (!std::filesystem::is_directory(folder))
      throw Error("name the folder that holds adapter_config.json");
    bool is_dora = false;
    concerning("adapter_config.json", [&] {
      const Json config = read_json_object(folder / "adapter_config.json");
      require_plain_lora(config);
      is_dora = field(config, "use_dora", false);
      stores_inputs_first_ = field(config, "fan_in_fan_out", false);
      alphas_ = alphas_in_order(config, folder / "adapter_config.json");
      settings_ = Json{{"lora_alpha", field<double>(config, "lora_alpha")},
                       {"use_rslora", field(config, "use_rslora", false)},
                       {"alpha_pattern", field(config, "alpha_pattern", Json::object())}}
                      .dump();
    });
    const std::string file = "adapter_model.safetensors";
    if (!std::filesystem::exists(folder / file)) throw Error("it has no {}", file);
    store_ = concerning(file, [&] { return read_safetensors_file(folder / file); });
    if (store_.tensors.empty()) throw Error("it has no tensors");
    for (const auto& [name, tensor] : store_.tensors) names_[without_wrappers(name)] = name;
    const auto is_a_length = [](const auto& entry) {
      return entry.first.find("lora_magnitude_vector") != std::string::npos;
    };
    if (is_dora != std::ranges::any_of(names_, is_a_length))
      throw Error("setting 'use_dora' is {}, and its tensors say otherwise", is_dora);
  });
}

CodedWeight Adapter::tensor_of(const std::string& module, std::string_view part) const {
  const auto name = names_.find(fmt::format("{}.{}", without_wrappers(module), part));
  if (name == names_.end()) return {};
  const StoredTensor& tensor = store_.tensors.at(name->second);
  if (tensor.type == nullptr || tensor.shape.empty())
    throw Error("tensor '{}' must hold rows of F32, F16 or BF16", name->second);
  applied_.insert(name->second);
  const size_t cols = tensor.shape.back();
  return Weight{tensor.type->type, count_of(tensor.shape) / cols, cols, tensor.data};
}

double Adapter::scale_of(const std::string& module, size_t rank) const {
  const Json settings = Json::parse(settings_);
  auto alpha = field<double>(settings, "lora_alpha");
  for (const auto& [pattern, own] : alphas_) {
    if (Regex(fmt::format(R"(^(.*\.)?({})$)", pattern)).matches(module).empty()) continue;
    alpha = own;
    break;
  }
  return alpha /
         (field<bool>(settings, "use_rslora") ? std::sqrt(rank) : static_cast<double>(rank));
}

CodedWeight Adapter::adapted(const CodedWeight& whole, const std::string& module,
                             const RowOrder& order) const {
  const auto in_order = [&](const CodedWeight& matrix) {
    if (matrix.rows != whole.rows)
      throw Error("it has {} rows for '{}', and the model {}", matrix.rows, module, whole.rows);
    return order ? with_rows_from(matrix, matrix.rows, order) : matrix;
  };
  // A module that was trained in full is saved in full.
  const CodedWeight saved = tensor_of(module, "weight");
  LowRank update{tensor_of(module, "lora_A.weight"), tensor_of(module, "lora_B.weight"),
                 saved.empty() ? whole : in_order(saved)};
  const CodedWeight by_token = tensor_of(module, "lora_embedding_A");
  if (!by_token.empty()) {
    update.up = held_transposed(by_token);
    update.down = held_transposed(tensor_of(module, "lora_embedding_B"));
  }
  if (update.base.cols != whole.cols)
    throw Error("its '{}' has another shape than the model's", module);
  if (update.up.empty() && update.down.empty()) return update.base;
  if (update.up.empty() || update.down.empty() || update.down.rows != update.up.cols ||
      update.down.cols != whole.cols) {
    throw Error(
        "its matrices for '{}' are [{}, {}] and [{}, {}], which do not make the model's [{}, {}]",
        module, update.up.rows, update.up.cols, update.down.rows, update.down.cols, whole.rows,
        whole.cols);
  }
  update.up = transformed(in_order(update.up), [scale = scale_of(module, update.down.rows)](
                                                   double value) { return scale * value; });

  std::vector<double> lengths;
  std::vector<double> factors;
  const CodedWeight magnitudes = tensor_of(module, "lora_magnitude_vector");
  if (!magnitudes.empty() && by_token.empty()) {
    lengths = in_order(held_transposed(magnitudes)).decode({0, whole.rows}).values;
  } else if (!magnitudes.empty()) {
    if (magnitudes.cols != whole.cols)
      throw Error("it has {} lengths for '{}', and the model {}", magnitudes.cols, module,
                  whole.cols);
    factors = factors_of_columns(update, magnitudes.decode({0, 1}).values);
  }
  const auto shared = std::make_shared<const LowRank>(std::move(update));
  CodedWeight merged = computed(whole.rows, whole.cols, [shared, lengths, factors](RowRange rows) {
    Matrix values = merged_rows(*shared, rows);
    for (size_t i = 0; i < values.values.size() && !factors.empty(); ++i)
      values.values[i] *= factors[i % values.cols];
    return lengths.empty() ? values : with_lengths(std::move(values), lengths);
  });
  merged.makeup.update = shared;
  return merged;
}

CodedWeight Adapter::applied_to(const CodedWeight& weight, const RowOrder& order) const {
  constexpr std::string_view suffix = ".weight";
  const std::string& name = weight.makeup.tensor;
  if (!weight.makeup.is_that_tensor || !name.ends_with(suffix)) return weight;
  CodedWeight changed = concerning(subject_, [&] {
    return adapted(weight.whole(), name.substr(0, name.size() - suffix.size()), order);
  });
  changed.makeup.tensor = name;
  changed.makeup.is_that_tensor = true;
  return changed.part(weight.place());
}

void Adapter::apply_to(Graph& graph) const {
  const auto is_looked_up = [&](const std::string& tensor) {
    return std::ranges::any_of(graph, [&](const Node& node) {
      return kind_of(node.op) == OpKind::Table && large_weights(node.op)->makeup.tensor == tensor;
    });
  };
  for (Node& node : graph) {
    CodedWeight* weight = large_weights(node.op);
    if (weight == nullptr) continue;
    // A tied output matrix is the embedding's tensor, but a module of its own.
    if (kind_of(node.op) == OpKind::Product && is_looked_up(weight->makeup.tensor))
      weight->makeup.tensor = "lm_head.weight";
    *weight = applied_to(*weight);
  }
  require_all_applied();
}

void Adapter::require_all_applied() const {
  for (const auto& [name, tensor] : store_.tensors) {
    if (applied_.contains(name)) continue;
    throw Error(
        "{}: tensor '{}' fits no matrix of the model; an adapter's biases, norms and routed "
        "experts "
        "are not supported",
        subject_, name);
  }
}

}  // namespace lockstep::reference
