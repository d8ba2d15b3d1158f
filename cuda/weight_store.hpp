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

  static Copy allocate(WeightType type, const Weight& like);

  Launcher launcher_;
  size_t threads_;
  Uploader uploader_;
  std::map<Weight, Copy> matrices_;
  std::map<Weight, Copy> decoded_;
};

}  // namespace lockstep::cuda
