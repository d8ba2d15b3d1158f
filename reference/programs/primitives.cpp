#include "reference/programs/primitives.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <map>
#include <numbers>
#include <numeric>
#include <vector>

namespace lockstep::reference {
namespace {

using enum Dependence;
using std::numbers::pi;

// The usual strides get loops of their own, which a compiler can vectorise.
template <auto Function>
void value_by_value(Lanes lanes) {
  const Lane y = lanes[0];
  const Lane a = lanes[1];
  const Lane b = lanes.back();
  if (y.stride == 1 && a.stride == 1 && b.stride == 1) {
    for (size_t i = 0; i < y.size; ++i) y.data[i] = Function(a.data[i], b.data[i], 0);
  } else if (y.stride == 1 && a.stride == 1 && b.stride == 0) {
    for (size_t i = 0; i < y.size; ++i) y.data[i] = Function(a.data[i], *b.data, 0);
  } else {
    for (size_t i = 0; i < y.size; ++i) y[i] = Function(a[i], b[i], 0);
  }
}

template <auto Function>
double of_one(double x, double /*unused*/, double /*unused*/) {
  return Function(x);
}

template <auto Function>
double of_two(double a, double b, double /*unused*/) {
  return Function(a, b);
}

template <auto Function>
constexpr Primitive unary(std::string_view name, Dependence dependence = Smooth) {
  return {name, "nn", dependence, of_one<Function>, value_by_value<of_one<Function>>};
}

template <auto Function>
constexpr Primitive binary(std::string_view name, Dependence dependence = Smooth) {
  return {name, "nnn", dependence, of_two<Function>, value_by_value<of_two<Function>>};
}

// Unlike std::max, these keep a NaN.
double larger(double a, double b) { return a > b || std::isnan(a) ? a : b; }
double smaller(double a, double b) { return a < b || std::isnan(a) ? a : b; }
double plus(double a, double b) { return a + b; }
double times(double a, double b) { return a * b; }

// An f64 holds every integer up to 2^53, and no larger one is meant.
template <typename Operation>
double on_bits(double a, double b) {
  if (!(std::abs(a) < 0x1p53 && std::abs(b) < 0x1p53)) return NAN;
  return static_cast<double>(Operation()(static_cast<int64_t>(a), static_cast<int64_t>(b)));
}

template <auto Combine>
void fold(Lanes lanes) {
  double result = lanes[1][0];
  for (size_t i = 1; i < lanes[1].size; ++i) result = Combine(result, lanes[1][i]);
  lanes[0][0] = result;
}

void running_sum(Lanes lanes) {
  double sum = 0;
  for (size_t i = 0; i < lanes[0].size; ++i) lanes[0][i] = sum += lanes[1][i];
}

void dot_of_lanes(Lanes lanes) {
  double sum = 0;
  for (size_t i = 0; i < lanes[1].size; ++i) sum += lanes[1][i] * lanes[2][i];
  lanes[0][0] = sum + (lanes.size() > 3 ? lanes[3][0] : 0);
}

void softmax_of_lane(Lanes lanes) {
  const Lane y = lanes[0];
  const Lane x = lanes[1];
  double highest = x[0];
  for (size_t i = 1; i < x.size; ++i) highest = larger(highest, x[i]);
  double total = 0;
  for (size_t i = 0; i < x.size; ++i) total += y[i] = std::exp(x[i] - highest);
  for (size_t i = 0; i < x.size; ++i) y[i] /= total;
}

// An index that an engine recorded may be out of range. Nothing that follows from it can agree.
void take(Lanes lanes) {
  const size_t place = place_of(lanes[2][0], lanes[1].size);
  lanes[0][0] = place < lanes[1].size ? lanes[1][place] : NAN;
}

template <bool Adds>
void put(Lanes lanes) {
  const size_t place = place_of(lanes[1][0], lanes[0].size);
  if (place == lanes[0].size) {
    lanes[0][0] = NAN;
  } else {
    lanes[0][place] = lanes[2][0] + (Adds ? lanes[0][place] : 0);
  }
}

// Of a lane in rising order.
template <typename Compare>
void count_while(Lanes lanes) {
  size_t count = 0;
  while (count < lanes[1].size && Compare()(lanes[1][count], lanes[2][0])) ++count;
  lanes[0][0] = static_cast<double>(count);
}

void count_up(Lanes lanes) {
  for (size_t i = 0; i < lanes[0].size; ++i) lanes[0][i] = static_cast<double>(i);
}

constexpr auto table = std::to_array<Primitive>({
    unary<[](double x) { return x; }>("copy", Copied),
    unary<[](double x) { return -x; }>("neg"),
    unary<[](double x) { return std::abs(x); }>("abs"),
    unary<[](double x) { return 1 / x; }>("reciprocal"),
    unary<[](double x) { return std::sqrt(x); }>("sqrt"),
    unary<[](double x) { return 1 / std::sqrt(x); }>("rsqrt"),
    unary<[](double x) { return std::exp(x); }>("exp"),
    unary<[](double x) { return std::expm1(x); }>("expm1"),
    unary<[](double x) { return std::log(x); }>("log"),
    unary<[](double x) { return std::log1p(x); }>("log1p"),
    unary<[](double x) { return std::log2(x); }>("log2"),
    unary<[](double x) { return std::sin(x); }>("sin"),
    unary<[](double x) { return std::cos(x); }>("cos"),
    unary<[](double x) { return std::tanh(x); }>("tanh"),
    unary<[](double x) { return std::erf(x); }>("erf"),
    unary<[](double x) { return 1 / (1 + std::exp(-x)); }>("sigmoid"),
    unary<[](double x) { return larger(x, 0); }>("relu"),
    unary<[](double x) { return larger(x, 0) + std::log1p(std::exp(-std::abs(x))); }>("softplus"),
    unary<[](double x) { return x / (1 + std::exp(-x)); }>("silu", Cancelling),
    unary<[](double x) { return x / 2 * (1 + std::erf(x / std::numbers::sqrt2)); }>("gelu",
                                                                                    Cancelling),
    unary<[](double x) {
      return x / 2 * (1 + std::tanh(std::sqrt(2 / pi) * (x + 0.044715 * x * x * x)));
    }>("gelu_tanh", Cancelling),
    unary<[](double x) { return std::floor(x); }>("floor", Jumping),
    unary<[](double x) { return std::ceil(x); }>("ceil", Jumping),
    unary<[](double x) { return std::nearbyint(x); }>("round", Jumping),
    unary<[](double x) { return std::trunc(x); }>("trunc", Jumping),
    unary<[](double x) { return x == 0 ? 0 : std::copysign(1.0, x); }>("sign", Jumping),
    unary<[](double x) { return x == 0; }>("logical_not", Jumping),
    binary<plus>("add"),
    binary<[](double a, double b) { return a - b; }>("sub"),
    binary<times>("mul"),
    binary<[](double a, double b) { return a / b; }>("div"),
    binary<[](double a, double b) { return b == 2 ? a * a : std::pow(a, b); }>("pow"),
    binary<[](double a, double b) { return a - b * std::floor(a / b); }>("remainder"),
    binary<larger>("maximum"),
    binary<smaller>("minimum"),
    binary<[](double a, double b) { return a == b; }>("eq", None),
    binary<[](double a, double b) { return a != b; }>("ne", None),
    binary<[](double a, double b) { return a < b; }>("lt", Jumping),
    binary<[](double a, double b) { return a <= b; }>("le", Jumping),
    binary<[](double a, double b) { return b < a; }>("gt", Jumping),
    binary<[](double a, double b) { return a >= b; }>("ge", Jumping),
    binary<[](double a, double b) { return a != 0 && b != 0; }>("logical_and", Jumping),
    binary<[](double a, double b) { return a != 0 || b != 0; }>("logical_or", Jumping),
    binary<[](double a, double b) { return (a != 0) != (b != 0); }>("logical_xor", Jumping),
    binary<on_bits<std::bit_and<>>>("bitwise_and", None),
    binary<on_bits<std::bit_or<>>>("bitwise_or", None),
    binary<on_bits<std::bit_xor<>>>("bitwise_xor", None),
    {"where", "nnnn", Selected, [](double when, double a, double b) { return when != 0 ? a : b; }},
    {"sum", "1n", Sum, nullptr, fold<plus>},
    {"prod", "1n", Product, nullptr, fold<times>},
    {"max", "1n", Extreme, nullptr, fold<larger>},
    {"min", "1n", Extreme, nullptr, fold<smaller>},
    {"cumsum", "nn", RunningSum, nullptr, running_sum},
    {"dot", "1nn[1]", Dot, nullptr, dot_of_lanes},
    {"softmax", "nn", Softmax, nullptr, softmax_of_lane},
    {"top", "kn", Ranks, nullptr, [](Lanes lanes) { write_top_indices(lanes[1], lanes[0]); }},
    {"take", "1n1", Taken, nullptr, take},
    {"put", "n11", Put, nullptr, put<false>},
    {"put_add", "n11", PutAdd, nullptr, put<true>},
    {"count_below", "1n1", None, nullptr, count_while<std::less<>>},
    {"count_up_to", "1n1", None, nullptr, count_while<std::less_equal<>>},
    {"range", "n", None, nullptr, count_up},
});

}  // namespace

void Primitive::apply(Lanes lanes) const {
  if (of_lanes != nullptr) return of_lanes(lanes);
  const Lane a = lanes[1];
  const Lane b = lanes[std::min<size_t>(2, lanes.size() - 1)];
  const Lane c = lanes.back();
  for (size_t i = 0; i < a.size; ++i) lanes[0][i] = of_values(a[i], b[i], c[i]);
}

bool Primitive::accepts(std::span<const size_t> lane_lengths) const {
  const size_t required = std::min(lengths.find('['), lengths.size());
  const size_t given = lane_lengths.size();
  if (given != required && (given != required + 1 || required == lengths.size())) return false;
  std::map<char, size_t> meant{{'1', 1}};
  for (size_t i = 0; i < given; ++i) {
    const char letter = lengths[i < required ? i : i + 1];
    if (meant.try_emplace(letter, lane_lengths[i]).first->second != lane_lengths[i]) return false;
  }
  return !meant.contains('k') || meant['k'] <= meant['n'];
}

std::span<const Primitive> primitives() { return table; }

size_t place_of(double index, size_t size) {
  const auto count = static_cast<double>(size);
  if (!(index >= -count && index < count) || index != std::trunc(index)) return size;
  return static_cast<size_t>(index < 0 ? index + count : index);
}

void write_top_indices(Lane values, Lane out) {
  std::vector<size_t> order(values.size);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t index) {
    return std::isnan(values[index]) ? HUGE_VAL : values[index];
  });
  for (size_t i = 0; i < out.size; ++i) out[i] = static_cast<double>(order[i]);
}

}  // namespace lockstep::reference
