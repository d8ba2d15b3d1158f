#include "reference/codecs/scheme.hpp"

#include <span>

#include "base/named.hpp"
#include "base/text.hpp"

namespace lockstep::reference {
namespace {

using Levels = Scheme::Levels;
using Rule = Scheme::Rule;
using ScaleType = Scheme::ScaleType;

const std::vector<Choice<Scheme>>& scheme_types() {
  static const std::vector<Choice<Scheme>> types = {
      {"int8", {Levels::Signed, 8}},
      {"int7", {Levels::Signed, 7}},
      {"int6", {Levels::Signed, 6}},
      {"int4", {Levels::Signed, 4}},
      {"uint8", {Levels::Unsigned, 8}},
      {"uint7", {Levels::Unsigned, 7}},
      {"uint6", {Levels::Unsigned, 6}},
      {"uint4", {Levels::Unsigned, 4}},
      {"fp8", {Levels::E4M3}},
      {"fp8_e5m2", {Levels::E5M2}},
      {"mxfp8", {Levels::E4M3, 8, 1, 32, ScaleType::PowerOfTwo}},
      {"mxfp4", {Levels::E2M1, 4, 1, 32, ScaleType::PowerOfTwo}},
      {"nvfp4", {Levels::E2M1, 4, 1, 16, ScaleType::E4M3}}};
  return types;
}

size_t block_size(std::string_view word) {
  const size_t size = parse_count(word, "a block's size");
  if (size == 0) throw Error("a block cannot be empty");
  return size;
}

void follow_word(Scheme& scheme, std::string_view word) {
  if (word == "noise") {
    scheme.rule = Rule::Unknown;
  } else if (word == "tensor" || word == "token" || word == "channel") {
    scheme.block_rows = word == "tensor" ? Scheme::all : 1;
    scheme.block_cols = Scheme::all;
  } else if (word.starts_with("scale=")) {
    scheme.fixed_scales = {parse_real(word.substr(word.find('=') + 1), "the scale")};
    if (!(scheme.fixed_scales[0] > 0)) throw Error("the scale must be above 0");
  } else if (word.find_first_not_of("0123456789x") == std::string_view::npos) {
    const size_t times = word.find('x');
    scheme.block_rows = times == std::string_view::npos ? 1 : block_size(word.substr(0, times));
    scheme.block_cols = block_size(times == std::string_view::npos ? word : word.substr(times + 1));
  } else {
    throw Error(
        "'{}' is none of tensor, token, channel, a group's size, ROWSxCOLUMNS, scale=X and noise",
        word);
  }
}

std::vector<Rule> rules_of(const Scheme& scheme) {
  using enum Rule;
  if (!scheme.fixed_scales.empty()) return {Usual};
  if (scheme.scale_type == ScaleType::E4M3) return {TensorScale, Usual};
  if (scheme.scale_type == ScaleType::PowerOfTwo) return {PowerDown, PowerUp, PowerNearest};
  if (scheme.levels == Levels::Signed) return {Usual, HalfRange, SignedExtreme};
  if (scheme.levels == Levels::Unsigned) return {Usual, OneBitLess, Offset};
  return {Usual, PowerUp};
}

}  // namespace

const SmallFloat* Scheme::float_type() const {
  switch (levels) {
    case Levels::E4M3: return &e4m3;
    case Levels::E5M2: return &e5m2;
    case Levels::E2M1: return &e2m1;
    default: return nullptr;
  }
}

bool Scheme::joins_rows() const {
  return std::isfinite(outlier_size) ||
         (fixed_scales.empty() && (block_rows > 1 || scale_type == ScaleType::E4M3));
}

std::string Scheme::text(std::string_view row) const {
  const auto type = std::ranges::find_if(scheme_types(), [&](const Choice<Scheme>& one) {
    return one.value.levels == levels && one.value.scale_type == scale_type &&
           (float_type() != nullptr || one.value.bits == bits);
  });
  std::string block = block_cols == all ? std::string(row) : std::to_string(block_cols);
  if (block_rows > 1)
    block = block_rows == all ? "tensor" : fmt::format("{}x{}", block_rows, block);
  return fmt::format(
      "{}:{}{}{}",
      type != scheme_types().end() ? std::string(type->name) : fmt::format("int{}", bits), block,
      fixed_scales.empty() ? "" : fmt::format(":scale={}", fixed_scales[0]),
      rule == Rule::Unknown ? ":noise" : "");
}

std::vector<Scheme> Scheme::conventions(const SmallFloat* engines_type) const {
  if (rule == Rule::Unknown) return {*this};
  std::vector<Scheme> ways;
  const auto add = [&](Rule by, Narrow what) {
    Scheme& way = ways.emplace_back(*this);
    way.rule = by;
    way.narrow = what;
    way.narrow_type = engines_type;
  };
  for (const Rule by : rules_of(*this)) {
    add(by, Narrow::Nothing);
    if (engines_type != nullptr && scale_type != ScaleType::PowerOfTwo && by != Rule::PowerUp) {
      add(by, Narrow::Scale);
      add(by, Narrow::ScaleAndQuotient);
    }
    if (float_type() == nullptr && block_cols != all) add(by, Narrow::StoredScale);
  }
  return ways;
}

Scheme Scheme::as_noise() const {
  Scheme unknown = *this;
  unknown.rule = Rule::Unknown;
  return unknown;
}

Scheme parse_scheme(std::string_view text) {
  return concerning(fmt::format("scheme '{}'", text), [&] {
    const std::vector<std::string_view> words = split(text, ":");
    Scheme scheme = require_named(scheme_types(), words.empty() ? "" : words[0], "type").value;
    for (const std::string_view word : std::span(words).subspan(1)) follow_word(scheme, word);
    return scheme;
  });
}

}  // namespace lockstep::reference
