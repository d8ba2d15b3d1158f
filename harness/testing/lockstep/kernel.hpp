#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <variant>

// Holds one kernel's output to the f64 reference op, within the noise that its rounding allows.
// Every matrix is row-major, with a row for each token. The ops only view their inputs.
namespace lockstep::testing {

using Floats = std::span<const float>;

// x times the transpose of an [outputs, inputs] matrix of weights.
struct Linear {
  Floats x;
  size_t inputs = 0;
  std::span<const std::byte> weights;
  std::string weight_type = "f32";  // or f16, bf16, q4_0, q4_k and so on, as GGUF lays them out
  Floats bias = {};
};

// Over each stretch of gain.size() values.
struct RmsNorm {
  Floats x;
  Floats gain;
  double eps = 1e-5;
};

struct Rope {
  Floats x;
  std::span<const int32_t> positions;  // one for each row
  size_t head_dim = 0;
  float theta = 10000;
  bool interleaved = false;  // pairs are neighbours, as in GGUF, and not halves
};

// Causal, for one sequence. The rows of q are the last of those in k and v.
struct Attention {
  Floats q;
  Floats k;
  Floats v;
  size_t heads = 0;
  size_t kv_heads = 0;
  size_t head_dim = 0;
  double scale = 0;   // 0 stands for 1 / sqrt(head_dim)
  double cap = 0;     // a soft cap on the scores; 0 for none
  size_t window = 0;  // 0 for none
};

struct GatedActivation {
  Floats gate;
  Floats up;
  std::string activation = "silu";  // or gelu, or gelu_pytorch_tanh
};

struct Add {
  Floats a;
  Floats b;
};

using Op = std::variant<Linear, RmsNorm, Rope, Attention, GatedActivation, Add>;

// As the options --precision, --profile and --kv.
struct Numerics {
  std::string precision = "f32";
  std::string profile = "eager";
  std::string kv = "f32";
};

struct Result {
  bool agrees = false;
  double ratio = 0;     // the worst error over its limit
  std::string message;  // where that is
};

// An output of the wrong size does not agree, nor does one whose limits would pass zeros. Throws
// std::runtime_error if the inputs do not fit together or a name is unknown.
[[gnu::visibility("default")]] Result check(const Op& op, Floats output,
                                            const Numerics& numerics = {});

}  // namespace lockstep::testing
