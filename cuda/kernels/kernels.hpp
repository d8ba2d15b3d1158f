#pragma once

#include "cuda/attention_plan.hpp"
#include "cuda/runtime/device.hpp"
#include "engine/ops.hpp"
#include "model/precision.hpp"

// Each function launches kernels and returns. Every pointer is to device memory.
namespace lockstep::cuda {

struct Launcher {
  cudaStream_t stream;
  Precision precision;  // to which results are rounded
  bool starts_early;    // a kernel may start while the one before it is still running
};

// What the kernels that run on this device were compiled for, such as 80. They lack the features
// of later GPUs even on one of those. Throws if this build holds no code for the device.
int kernel_architecture();

// Rows of any type, `pitch` bytes apart.
struct Stored {
  WeightType type = WeightType::F32;
  std::byte* data = nullptr;
  size_t rows = 0;
  size_t cols = 0;
  size_t pitch = 0;

  Stored slice(size_t first, size_t count) const {
    return {type, data + first * pitch, count, cols, pitch};
  }
};

// What follows a product.
struct Finish {
  const float* bias;  // or null
  float cap;
};

// `to` is f32, f16 or bf16, with rows padded as on the device.
void decode(const Launcher& launcher, const Stored& weight, const Stored& to);
void embed(const Launcher& launcher, const Stored& table, const Token* tokens, float scale,
           engine::Rows out);
// For a few rows. It decodes the weights as it reads them.
void multiply_directly(const Launcher& launcher, engine::Rows in, const Stored& weight,
                       Finish finish, engine::Rows out);

void finish_product(const Launcher& launcher, Finish finish, engine::Rows out);
// To the launcher's precision, which is f16 or bf16.
void narrow(const Launcher& launcher, engine::Rows in, uint16_t* out);
void rms_norm(const Launcher& launcher, const engine::RmsNorm& op, const float* gain);
void rope(const Launcher& launcher, const engine::Rope& op, const int32_t* positions,
          const double* frequencies);
void add(const Launcher& launcher, const engine::Add& op);
void gated_activation(const Launcher& launcher, const engine::GatedActivation& op);

// Between any two types of cache. The rows of `to` must not overlap.
void encode(const Launcher& launcher, const Stored& from, const Stored& to);

// Consecutive positions of keys or values.
struct Page {
  std::byte* data;
  size_t pitch;
  size_t first;
  size_t type;  // a WeightType, as wide as the rest so that no byte is padding
};

struct Pages {
  Page first;
  const Page* all;  // null if there is just one
  size_t count;
};

struct AttentionJob {
  const float* queries;
  float* out;
  unsigned rows;
  unsigned heads;
  unsigned head_dim;
  Pages keys;
  Pages values;
  const HeadPair* heads_by_group;
  const engine::KeyRange* visible;
  float scale;
  float cap;
  AttentionPlan plan;
  float* partials;  // of plan.partial_floats
};

void attend(const Launcher& launcher, const AttentionJob& job);
void attend_on_tensor_cores(const Launcher& launcher, const AttentionJob& job);
// The side pass. It writes nothing that another kernel reads. `probs` may be empty.
void expose_attention(const Launcher& launcher, const AttentionJob& job, engine::Rows scores,
                      engine::Rows probs);

}  // namespace lockstep::cuda
