#pragma once

#include "engine/backend.hpp"

// The backend for NVIDIA GPUs. Every sum is in f32. Products of more than 4 rows go to cuBLAS, with
// the weights decoded a part at a time; in f32 it runs in pedantic mode, so that no variable can
// switch it to emulated arithmetic. Attention is fused, so a separate pass computes any scores for
// a trace. Recording changes no kernel: tensors are copied to the host while the pass goes on.
namespace lockstep::cuda {

// Empty if this build has the backend, and this machine a device and cuBLAS for it.
const std::string& why_unavailable();
inline bool available() { return why_unavailable().empty(); }

// Whether this machine shows a GPU at all. If so, its owner wants to hear why it was not used.
bool sees_a_gpu();

// 0 and false unless it is available.
size_t free_memory();
bool has_fast_f64();

// What the backend takes beside the weights and what it is asked to allocate.
inline constexpr size_t scratch_bytes = size_t{512} << 20;

// On a recent GPU.
constexpr bool computes_in(Precision precision) {
  return precision != Precision::F64 && precision != Precision::Q8;
}
// For such a precision and an available GPU: empty unless that is too old for it.
std::string why_not_in(Precision precision);

// Throws, saying why, unless available().
std::unique_ptr<engine::Backend> make_backend(const engine::BackendOptions& options);

}  // namespace lockstep::cuda
