#include "harness/causes/generators/functions.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/named.hpp"

namespace lockstep::generators {
namespace {

using reference::Primitive;

constexpr Primitive activation(std::string_view name, double (*function)(double, double, double)) {
  return {name, "nn", reference::Dependence::Cancelling, function};
}

// Engines have these as one function, where a graph would have several steps.
constexpr auto activations = std::to_array<Primitive>({
    activation("quick_gelu",
               [](double x, double, double) { return x / (1 + std::exp(-1.702 * x)); }),
    activation("squared relu", [](double x, double, double) { return x > 0 ? x * x : 0; }),
    activation("leaky_relu", [](double x, double, double) { return x > 0 ? x : 0.01 * x; }),
    activation("elu", [](double x, double, double) { return x > 0 ? x : std::expm1(x); }),
    activation("mish",
               [](double x, double, double) { return x * std::tanh(std::log1p(std::exp(x))); }),
    activation("hardswish",
               [](double x, double, double) { return x * std::clamp(x + 3, 0.0, 6.0) / 6; }),
    activation("hardtanh", [](double x, double, double) { return std::clamp(x, -1.0, 1.0); }),
    activation("square", [](double x, double, double) { return x * x; }),
    activation("exp2", [](double x, double, double) { return std::exp2(x); }),
});

const std::vector<std::vector<std::string_view>> families = {
    {"silu", "gelu", "gelu_tanh", "relu", "sigmoid", "tanh", "softplus", "erf", "exp", "expm1",
     "log", "log1p", "sin", "cos", "sqrt", "rsqrt", "reciprocal", "abs"},
    {"add", "sub", "mul", "div", "maximum", "minimum"},
    {"sum", "prod", "max", "min"}};

}  // namespace

const Primitive& primitive_named(std::string_view name) {
  return require_named(reference::primitives(), name, "primitive");
}

std::vector<const Primitive*> functions_of_one_value() {
  return other_functions(primitive_named("softmax"));
}

std::vector<const Primitive*> other_functions(const Primitive& primitive) {
  std::vector<const Primitive*> others;
  // A softmax, too, gives a value for each of its inputs.
  const std::string_view like = primitive.name == "softmax" ? "exp" : primitive.name;
  for (const std::vector<std::string_view>& family : families) {
    if (std::ranges::count(family, like) == 0) continue;
    for (const std::string_view name : family) {
      if (name != primitive.name) others.push_back(&primitive_named(name));
    }
    for (const Primitive& other : activations) {
      if (&family == &families.front()) others.push_back(&other);
    }
  }
  return others;
}

}  // namespace lockstep::generators
