#pragma once

#include <span>

#include "model/site.hpp"

namespace lockstep::engine {

// Sees the sites of a forward pass, in graph order. It cannot change them.
class Observer {
 public:
  virtual ~Observer() = default;

  virtual bool wants(Site site) const = 0;
  virtual void observe(Site site, std::span<const float> values, size_t rows) = 0;
};

}  // namespace lockstep::engine
