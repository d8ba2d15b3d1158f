#include "cuda/weight_store.hpp"

#include "cuda/kernels/blocks.hpp"

namespace lockstep::cuda {

WeightStore::Copy WeightStore::allocate(WeightType type, const Weight& like) {
  const size_t pitch = device_pitch(type, like.cols);
  Copy made;
  made.stored = {type, made.memory.reserve(like.rows * pitch), like.rows, like.cols, pitch};
  return made;
}

const Stored& WeightStore::matrix(const Weight& weight) {
  auto found = matrices_.find(weight);
  if (found == matrices_.end()) {
    Copy made = allocate(weight.type, weight);
    uploader_.upload(weight, made.stored.data, made.stored.pitch, threads_);
    found = matrices_.emplace(weight, std::move(made)).first;
  }
  return found->second.stored;
}

const float* WeightStore::floats(const Weight& weight) {
  if (weight.empty()) return nullptr;
  auto found = decoded_.find(weight);
  if (found == decoded_.end()) {
    Copy made = allocate(WeightType::F32, weight);
    decode(launcher_, matrix(weight), made.stored);
    found = decoded_.emplace(weight, std::move(made)).first;
  }
  return reinterpret_cast<const float*>(found->second.stored.data);
}

}  // namespace lockstep::cuda
