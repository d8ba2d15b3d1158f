#pragma once

#include <vector>

#include "base/files.hpp"
#include "base/random.hpp"
#include "engine/ops.hpp"
#include "harness/findings/tally.hpp"
#include "harness/numerics/noise.hpp"
#include "harness/products/library.hpp"
#include "harness/synth/quantize.hpp"
#include "harness/synth/random_model.hpp"
#include "model/model.hpp"
#include "reference/families/decoder.hpp"

namespace lockstep::fixtures {

using Floats = std::vector<float>;

inline Floats normal_values(Random& random, size_t count, float spread = 1,
                            Precision type = Precision::F32) {
  Floats values(count);
  for (float& value : values) value = round_to(type, spread * random.normal());
  return values;
}

inline Matrix matrix_of(const Floats& values, size_t cols, size_t first_row = 0) {
  Matrix matrix({first_row, first_row + values.size() / cols}, cols);
  matrix.values.assign(values.begin(), values.end());
  return matrix;
}

inline engine::Rows rows_of(Floats& values, size_t width) {
  return {values.data(), values.size() / width, width};
}

inline engine::CachePage page_of(Floats& values, size_t width) {
  return {WeightType::F32, std::as_writable_bytes(std::span(values)).data(), width, 0,
          values.size() / width};
}

inline Timeline timeline_of(size_t rows) {
  Timeline timeline;
  timeline.append_step(std::vector<Token>(rows));
  return timeline;
}

// Stored at an odd address and with nothing after it, as in a file.
class OwnedWeight {
 public:
  OwnedWeight(const Floats& values, size_t cols, WeightType type = WeightType::F32)
      : bytes_(1 + bytes_for(type, values.size())),
        view_{type, values.size() / cols, cols, &bytes_[1]} {
    quantize(type, values, std::span(bytes_).subspan(1));
  }
  OwnedWeight(const OwnedWeight&) = delete;
  OwnedWeight& operator=(const OwnedWeight&) = delete;

  const Weight& operator*() const { return view_; }

 private:
  std::vector<std::byte> bytes_;
  Weight view_;
};

// The largest error of `actual`, in units of the predicted noise.
inline double score(const reference::Op& op, const reference::Call& call,
                    std::span<const float> actual, const Numerics& numerics = {}) {
  const Matrix exact = reference::evaluate(op, call);
  const std::vector<double> got(actual.begin(), actual.end());
  if (got.size() != exact.values.size()) return reports::infinite_ratio;
  return compare_elements(exact.values, got, predict_noise(op, call, exact, numerics).values).ratio;
}

// No size is a multiple of a vector's, unless `head_dim` is.
inline Model awkward_model(size_t head_dim = 18) {
  const ScratchFolder folder;
  write_gguf({{.layers = 2,
               .hidden = 54,
               .ffn = 77,
               .heads = 6,
               .kv_heads = 2,
               .head_dim = head_dim,
               .vocab = 301}},
             folder.path() / "model.gguf");
  return Model(folder.path() / "model.gguf");  // the mapping outlives the file
}

inline std::vector<Token> some_tokens(size_t count) {
  std::vector<Token> tokens(count);
  for (size_t i = 0; i < count; ++i) tokens[i] = static_cast<Token>((i * 37 + 5) % 301);
  return tokens;
}

}  // namespace lockstep::fixtures
