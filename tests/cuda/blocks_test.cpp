#include "cuda/kernels/blocks.hpp"

#include <gtest/gtest.h>

#include "reference/codecs/dequantize.hpp"
#include "tests/support/fixtures.hpp"

// The decoders that kernels use, compiled for the host.
namespace lockstep {
namespace {

// Every bit of a block is random, and so are its scales, NaN among them.
template <typename Decode>
void expect_exact(const WeightTypeInfo& type, const Decode& decode) {
  constexpr size_t cols = 256 * 40;
  Random random{type.gguf_id};
  std::vector<std::byte> bytes(bytes_for(type.type, cols));
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random.bits());
  const auto exact = reference::dequantize_row({type.type, 1, cols, bytes.data()}, 0);
  for (unsigned column = 0; column < cols; ++column) {
    const float value = decode(bytes.data(), column);
    if (std::isfinite(exact[column])) {
      ASSERT_EQ(value, static_cast<float>(exact[column])) << type.name << " at " << column;
    } else {
      ASSERT_FALSE(std::isfinite(value)) << type.name << " at " << column;
    }
  }
}

TEST(DeviceBlocks, EveryWeightTypeDecodesExactly) {
  for (const WeightTypeInfo& type : backend_types) {
    expect_exact(type, [&](const std::byte* row, unsigned column) {
      return with_type(type.type, [&](auto constant) {
        return cuda::decode_octet<constant>(row, column - column % 8).values[column % 8];
      });
    });
  }
}

TEST(DeviceBlocks, EveryCacheTypeDecodesExactly) {
  for (const auto* name : {"f32", "f16", "bf16", "q8_0", "q4_0"}) {
    const WeightType type = parse_cache(name).type;
    expect_exact(info(type), [&](const std::byte* row, unsigned column) {
      return cuda::cached_value(type, row, column);
    });
  }
}

TEST(DeviceBlocks, RowsWithoutBlocksAreAlignedForWideLoads) {
  EXPECT_EQ(cuda::device_pitch(WeightType::F16, 172), 352);
  EXPECT_EQ(cuda::device_pitch(WeightType::F32, 1), 32);
  EXPECT_EQ(cuda::device_pitch(WeightType::Q4_0, 96), 54);
}

}  // namespace
}  // namespace lockstep
