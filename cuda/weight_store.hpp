#pragma once

#include <map>

#include "cuda/kernels/kernels.hpp"
#include "cuda/runtime/uploader.hpp"

namespace lockstep::cuda {

// Device copies of weights, each made when an op first needs it.
class WeightStore {
 public:
  WeightStore(const Launcher& launcher, size_t threads)
      : launcher_(launcher), threads_(threads), uploader_(launcher.stream) {}

  // In the type that the file has.
  const Stored& matrix(const Weight& weight);
  // A gain or a bias. Null if it is empty.
  const float* floats(const Weight& weight);

 private:
  struct Copy {
    Buffer memory;
    Stored stored;
  };
  using Key = std::tuple<const std::byte*, WeightType, size_t, size_t>;

  static Key key_of(const Weight& weight) {
    return {weight.data, weight.type, weight.rows, weight.cols};
  }
  static Copy allocate(WeightType type, const Weight& like);

  Launcher launcher_;
  size_t threads_;
  Uploader uploader_;
  std::map<Key, Copy> matrices_;
  std::map<Key, Copy> decoded_;
};

}  // namespace lockstep::cuda
