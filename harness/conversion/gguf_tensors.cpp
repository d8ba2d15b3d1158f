#include "harness/conversion/gguf_tensors.hpp"

#include <cfloat>

#include "base/progress.hpp"
#include "base/text.hpp"
#include "harness/conversion/tensor_roles.hpp"
#include "harness/conversion/values.hpp"
#include "harness/models/row_finder.hpp"
#include "reference/tensor/extents.hpp"

namespace lockstep {
namespace {

using reference::CodedWeight;
using reference::NamedWeight;
using Place = RowFinder::Place;

// Where the rows should be, given the rows that they take up.
std::vector<Place> in_order(std::vector<Place> places, size_t tensors) {
  std::vector<Place> sorted = places;
  std::ranges::sort(sorted);
  std::vector<std::vector<Place>::iterator> next(tensors);
  for (size_t tensor = 0; tensor < tensors; ++tensor)
    next[tensor] = std::ranges::lower_bound(sorted, Place{tensor, 0});
  for (Place& place : places) place = *next[place.tensor]++;
  return places;
}

// Unless that is 0, each head's halves are interleaved.
std::vector<Place> interleaved(const std::vector<Place>& places, size_t head_dim) {
  std::vector<Place> moved = places;
  for (size_t row = 0; head_dim > 0 && row < places.size() / head_dim * head_dim; ++row)
    moved[row] = places[row - row % head_dim + interleaved_index(row % head_dim, head_dim)];
  return moved;
}

class Comparer {
 public:
  Comparer(const GgufToCompare& file, size_t threads, reports::ModelComparison& comparison)
      : file_(file), order_(file.layout.order), threads_(threads), out_(comparison) {}

  void compare(const NamedWeight& parameter) {
    const int layer = reference::layer_in_name(parameter.name).value_or(no_layer);
    last_layer_ = std::max(last_layer_, layer);
    const auto matrix =
        placed_.find(replace_all(replace_all(parameter.name, ".bias", ""), "_bias", ""));
    // A convolution has many rows for each value of its bias.
    if (matrix != placed_.end() && parameter.name.ends_with("bias") &&
        matrix->second.places.size() <= parameter.values.rows * parameter.values.cols) {
      compare_bias(parameter, matrix->second);
    } else if (parameter.values.rows == 1 || parameter.values.cols == 1) {
      compare_vector(parameter, layer);
    } else {
      compare_matrix(parameter, layer);
    }
  }

  void finish() {
    if (order_ == RowOrder::Unknown) {
      out_.gaps.push_back(fmt::format(
          "it is not known how llama.cpp arranges the tensors of '{}'; `check` judges that on a "
          "dump from lockstep-llama",
          file_.layout.architecture));
    }
    for (const auto& [name, tensor] : file_.store.tensors) {
      // Later layers predict further tokens.
      if (used_.contains(name) || reference::layer_in_name(name).value_or(0) > last_layer_)
        continue;
      if (name.starts_with("rope_")) {
        out_.gaps.push_back(fmt::format("RoPE's factors in {} were not compared", name));
      } else {
        add({"tensor", name, "unexpected", "A has no such values"});
      }
    }
  }

 private:
  // Of a matrix's rows.
  struct Placed {
    std::vector<std::string> tensors;
    std::vector<Place> places;
  };

  // A converter may change an unknown architecture's values in any way.
  void add(reports::ModelDifference difference) {
    if (order_ != RowOrder::Unknown) return out_.differences.push_back(std::move(difference));
    out_.gaps.push_back(fmt::format("{} may differ: {}", difference.name, difference.detail));
  }

  void add(const ValuePair::Result& result, const std::string& tensor) {
    if (!result.difference) return result.add_to(out_, tensor);
    ++out_.compared_tensors;
    add({"tensor", tensor, result.difference->name, result.difference->detail});
  }

  // Rows that are not found are taken to follow the last one that is.
  std::vector<Place> places_of(const CodedWeight& a, RowFinder& finder, bool& is_found) const {
    constexpr size_t most_misses = 16;  // each is a search through the whole layer
    constexpr size_t rows_at_once = 64;
    const auto is_unused = [&](const StoredRows& one) { return !used_.contains(one.name); };
    const auto is_alike = [&](const StoredRows& one) {
      return is_unused(one) && one.count() == a.rows;
    };
    auto guess = std::ranges::find_if(finder.tensors, is_alike);
    if (guess == finder.tensors.end()) guess = std::ranges::find_if(finder.tensors, is_unused);
    Place next{static_cast<size_t>(guess - finder.tensors.begin()), 0};
    std::vector<Place> places;
    size_t misses = 0;
    WeightFit fit;
    for (size_t first = 0; first < a.rows; first += rows_at_once) {
      throw_if_interrupted();
      const Matrix rows = a.decode({first, std::min(first + rows_at_once, a.rows)});
      for (size_t row = rows.rows.begin; row < rows.rows.end; ++row) {
        const auto place = misses < most_misses ? finder.find(rows[row], fit) : std::nullopt;
        misses += place ? 0U : 1U;
        next = place.value_or(next);
        if (next.tensor == finder.tensors.size() || next.row >= finder.tensors[next.tensor].count())
          return places;
        places.push_back(next);
        ++next.row;
      }
    }
    is_found = misses == 0;
    return places;
  }

  void compare_matrix(const NamedWeight& parameter, int layer) {
    const std::string_view role = role_in_name(parameter.name);
    const bool is_tied = role == "output" && !file_.store.tensors.contains("output.weight");
    std::vector<StoredRows> tensors = rows_of_width(file_.store, layer, parameter.values.cols);
    std::erase_if(tensors, [&](const StoredRows& one) {
      return is_tied ? one.name != "token_embd.weight" : !may_hold(one.name, parameter.name);
    });
    // Those of the same role are the best guess for a matrix that is not found.
    std::ranges::stable_partition(
        tensors, [&](const StoredRows& one) { return role_in_name(one.name) == role; });
    if (is_tied) used_.erase("token_embd.weight");
    RowFinder finder(std::move(tensors));
    const CodedWeight a = file_.layout.as_in_gguf(parameter);
    bool is_found = false;
    const std::vector<Place> found = finder.regular(places_of(a, finder, is_found));
    const bool is_a_table = role == "embedding" || role == "output";
    if (found.empty() ||
        found.size() < (is_a_table ? std::min(file_.pieces.value_or(a.rows), a.rows) : a.rows))
      return add({"tensor", parameter.name, "missing", "B has no room for its values"});

    const std::vector<Place> plain = in_order(found, finder.tensors.size());
    const std::vector<Place> turned =
        interleaved(plain, role == "q" || role == "k" ? file_.layout.head_dim : 0);
    const bool regroups = order_ == RowOrder::Regrouped && role == "qkv";
    if (order_ == RowOrder::AsQ && role == "q") q_is_interleaved_ = found != plain;
    const bool is_interleaved = order_ == RowOrder::Interleaved || q_is_interleaved_;
    const std::vector<Place>& needed = order_ == RowOrder::Unknown || regroups ? found
                                       : is_interleaved                        ? turned
                                                                               : plain;
    Placed& placed = placed_[replace_all(parameter.name, ".weight", "")];
    for (const StoredRows& one : finder.tensors) placed.tensors.push_back(one.name);
    placed.places = needed;
    for (const Place place : needed) used_.insert(placed.tensors[place.tensor]);

    const CodedWeight b = finder.gathered(needed, a.cols);
    const ValuePair pair(a, b, parameter.stored, b);
    const auto reason = [&]() -> std::optional<Reason> {
      for (const std::vector<Place>* other : {&plain, &turned}) {
        if (*other == needed || !pair.sample_agrees(a, finder.gathered(*other, a.cols))) continue;
        return other == &plain
                   ? Reason{"not permuted",
                            "each head's rows are in halves order, and B needs interleaved"}
                   : Reason{"permuted",
                            "each head's rows are in interleaved order, and B needs halves"};
      }
      if (is_found && found != needed)
        return Reason{"reordered", "B has its rows in another order"};
      if (is_tied)
        return Reason{"tied", "B uses the embedding, and A has an output matrix of its own"};
      return std::nullopt;
    };
    ValuePair::Result result = pair.compare({threads_}, reason);
    if (regroups && found == plain)
      result.difference = {"not permuted",
                           "its rows go head by head, and B needs Q, then K, then V"};
    const std::string& tensor = placed.tensors[needed.front().tensor];
    if (!result.difference && !keeps_order_of_parts(tensor, role, needed.front().row))
      result.difference = {"reordered",
                           "its parts must be Q, K and V, or gate and up, in that order"};
    add(result, tensor);
  }

  // Of the matrices that a converter has joined into one tensor.
  bool keeps_order_of_parts(const std::string& tensor, std::string_view role, size_t first_row) {
    constexpr auto parts = std::to_array<std::string_view>({"q", "k", "v", "gate", "up"});
    const auto part = std::ranges::find(parts, role);
    if (part == parts.end()) return true;
    std::map<ptrdiff_t, size_t>& first_rows = first_rows_[tensor];
    first_rows[part - parts.begin()] = first_row;
    return std::ranges::is_sorted(first_rows, {}, [](const auto& one) { return one.second; });
  }

  std::optional<Weight> vector_named(const std::string& name) const {
    const auto stored = file_.store.tensors.find(name);
    if (stored == file_.store.tensors.end() || stored->second.type == nullptr) return std::nullopt;
    return Weight{stored->second.type->type, 1, reference::count_of(stored->second.shape),
                  stored->second.data};
  }

  static CodedWeight as_one_row(const CodedWeight& weight) {
    return reference::tabulated(1, weight.rows * weight.cols,
                                [all = weight.decode({0, weight.rows}).values](
                                    size_t /*row*/, size_t column) { return all[column]; });
  }

  // Its values lie as its matrix's rows do.
  void compare_bias(const NamedWeight& parameter, const Placed& matrix) {
    std::map<size_t, std::vector<double>> held;  // by tensor
    std::vector<double> values;
    std::string name;
    Weight stored;
    for (const Place place : matrix.places) {
      if (!held.contains(place.tensor)) {
        name = replace_all(matrix.tensors[place.tensor], ".weight", ".bias");
        const auto bias = vector_named(name);
        if (!bias) return add({"tensor", name, "missing", fmt::format("A has {}", parameter.name)});
        used_.insert(name);
        stored = *bias;
        held[place.tensor] = reference::dequantize_row(stored, 0);
      }
      if (place.row >= held[place.tensor].size())
        return add({"tensor", name, "wrong shape", "it is shorter than its matrix"});
      values.push_back(held[place.tensor][place.row]);
    }
    const CodedWeight a = as_one_row(parameter.values);
    values.resize(a.cols);
    const CodedWeight b =
        reference::tabulated(1, a.cols, [&](size_t, size_t i) { return values[i]; });
    add(ValuePair(a, b, parameter.stored, stored).compare({threads_}), name);
  }

  // With the unused tensor of its size that is nearest to it, or to it with a gain offset.
  void compare_vector(const NamedWeight& parameter, int layer) {
    const CodedWeight a = as_one_row(file_.layout.as_in_gguf(parameter));
    const std::vector<double> own = a.row(0);
    const auto shifted = [&](double offset) {
      return transformed(a, [offset](double value) { return value + offset; });
    };
    std::tuple<double, bool, std::string> best{HUGE_VAL, true, ""};
    for (const auto& [name, stored] : file_.store.tensors) {
      if (reference::layer_in_name(name).value_or(no_layer) != layer || used_.contains(name) ||
          !may_hold(name, parameter.name) || name.starts_with("rope_"))
        continue;
      const auto values = vector_named(name);
      if (!values || values->cols != a.cols) continue;
      const std::vector<double> theirs = reference::dequantize_row(*values, 0);
      for (const double offset : {0.0, 1.0, -1.0}) {
        double distance = offset * offset * 1e-6;  // an exact match goes first
        for (size_t i = 0; i < own.size(); ++i)
          distance += std::pow(theirs[i] - own[i] - offset, 2);
        best = std::min(best, {distance < DBL_MAX ? distance : DBL_MAX,
                               role_in_name(name) != role_in_name(parameter.name), name});
      }
    }
    const std::string& name = std::get<std::string>(best);
    if (name.empty())
      return add({"tensor", parameter.name, "missing", "B has no tensor of its size left"});
    used_.insert(name);
    const CodedWeight b = *vector_named(name);
    const ValuePair pair(a, b, parameter.stored, b, parameter.adds_one ? 1 : 0);
    const auto reason = [&]() -> std::optional<Reason> {
      for (const double offset : {1.0, -1.0}) {
        if (pair.sample_agrees(shifted(offset), b))
          return Reason{"gain offset",
                        fmt::format("every gain is too {} by 1", offset > 0 ? "large" : "small")};
      }
      return std::nullopt;
    };
    add(pair.compare({threads_}, reason), name);
  }

  const GgufToCompare& file_;
  RowOrder order_;
  size_t threads_;
  reports::ModelComparison& out_;
  std::map<std::string, Placed, std::less<>> placed_;  // by the matrix's name, without ".weight"
  std::map<std::string, std::map<ptrdiff_t, size_t>> first_rows_;  // by tensor and part
  std::set<std::string> used_;
  int last_layer_ = no_layer;
  bool q_is_interleaved_ = false;
};

}  // namespace

void compare_with_gguf_tensors(const std::vector<NamedWeight>& source, const GgufToCompare& file,
                               size_t threads, reports::ModelComparison& comparison) {
  Comparer comparer(file, threads, comparison);
  Progress progress("comparing weights");
  for (const NamedWeight& parameter : source) {
    progress.update(static_cast<double>(&parameter - source.data()) /
                    static_cast<double>(source.size()));
    comparer.compare(parameter);
  }
  comparer.finish();
}

}  // namespace lockstep
