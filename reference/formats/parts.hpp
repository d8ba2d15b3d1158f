#pragma once

#include <set>

#include "base/json_file.hpp"
#include "reference/codecs/elements.hpp"
#include "reference/codecs/scaled_levels.hpp"
#include "reference/formats/checkpoint.hpp"

// What the readers of quantised formats are written in terms of.
namespace lockstep::reference::formats {

// The stored tensors that make up one matrix, found from the one that holds its levels. Every
// method throws, naming the tensor, on one that is missing or does not fit.
class Parts {
 public:
  // The names of those that are read go into `used`.
  Parts(const TensorStore& store, std::string levels, std::set<std::string>& used);

  const std::string name;  // of the levels
  // With the dot after it: "model.layers.0.mlp.up_proj."
  const std::string module;

  bool levels_are(std::string_view last_word, std::initializer_list<std::string_view> types) const;
  bool has(const std::string& tensor) const { return store_.tensors.contains(tensor); }
  const StoredTensor& take(const std::string& tensor) const;
  // With all but its last axis as rows. It must have two axes or more.
  std::pair<size_t, size_t> matrix_size(const std::string& tensor) const;

  // All of these are finite. With `as_type`, bytes are read as that safetensors type.
  std::vector<double> list(const std::string& tensor) const;
  double positive_number(const std::string& tensor) const;
  CodedWeight table(const std::string& tensor, size_t rows, size_t cols,
                    std::string_view as_type = "") const;

  // A matrix with one level in each element, or with several in each of its bytes or words.
  ScaledLevels plain_levels() const;
  ScaledLevels packed_levels(size_t bits, std::optional<size_t> cols = {}) const;
  ScaledLevels fp4_levels() const;

  // For the blocks that `matrix` states.
  CodedWeight by_block(const std::string& tensor, const ScaledLevels& matrix,
                       std::string_view as_type = "") const;
  // One scale for all, or one for each row, as the tensor's size says.
  void scale_by_tensor_or_row(const std::string& tensor, ScaledLevels& matrix) const;

  // From a tensor that has the group of each column.
  std::vector<size_t> groups_of_columns(const std::string& tensor,
                                        const ScaledLevels& matrix) const;

  // Whether the module's path starts with a match of the regular expression.
  bool module_matches(const std::string& pattern) const;

  // As the module's weight, unless it has another name.
  QuantisedTensor finish(const ScaledLevels& matrix, std::vector<Scheme> inputs = {},
                         std::string other_name = "") const;

 private:
  const TensorStore& store_;
  std::set<std::string>& used_;
};

// Unsigned numbers of up to 8 bits, end to end in each row or in each column of a matrix of
// little-endian words, the lowest bits first.
class Fields {
 public:
  enum class Along { Rows, Columns };

  // Throws unless the tensor has just the room for `rows` by `cols` of them.
  Fields(const Parts& parts, const std::string& tensor, size_t bits, Along along, size_t rows,
         size_t cols);

  unsigned at(size_t row, size_t column) const {
    const size_t bit = (along_ == Along::Rows ? column : row) * bits_;
    const auto byte_at = [&](size_t index) {
      return static_cast<unsigned>(along_ == Along::Rows
                                       ? data_[row * row_bytes_ + index]
                                       : data_[index / 4 * row_bytes_ + 4 * column + index % 4]);
    };
    const unsigned next = bit % 8 + bits_ > 8 ? byte_at(bit / 8 + 1) : 0;
    return (byte_at(bit / 8) | next << 8) >> bit % 8 & ((1U << bits_) - 1);
  }

 private:
  const std::byte* data_ = nullptr;
  size_t bits_;
  Along along_;
  size_t row_bytes_ = 0;
};

// A setting that counts the columns of a group. -1 means a whole row.
size_t group_size_in(const Json& settings, size_t cols, const std::string& key = "group_size");

// Each gives the matrix whose levels `parts` has, or nothing if that tensor holds none.
using Found = std::optional<QuantisedTensor>;
Found read_awq(const Parts& parts, const Json& config);
Found read_bitsandbytes(const Parts& parts, const Json& config);
Found read_compressed_tensors(const Parts& parts, const Json& config);
Found read_fbgemm_fp8(const Parts& parts, const Json& config);
Found read_fp8(const Parts& parts, const Json& config);
Found read_gptq(const Parts& parts, const Json& config);
Found read_mlx(const Parts& parts, const Json& config);
Found read_modelopt(const Parts& parts, const Json& config);
Found read_mxfp4(const Parts& parts, const Json& config);

// From compressed-tensors' arguments for some values, without any static scale.
Scheme scheme_of_arguments(const Json& arguments);

}  // namespace lockstep::reference::formats
