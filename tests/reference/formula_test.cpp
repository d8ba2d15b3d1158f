#include "reference/ops/formula.hpp"

#include <gtest/gtest.h>

#include "base/error.hpp"
#include "base/random.hpp"
#include "harness/products/library.hpp"

namespace lockstep::reference {
namespace {

ProgramStep step_of(std::string_view name, std::vector<size_t> shape,
                    std::vector<BufferView> views) {
  return {&*std::ranges::find(primitives(), name, &Primitive::name), std::move(shape),
          std::move(views)};
}

// Of x, which is [heads, rows, width]: softmax(x x') x, with the rows first.
struct SelfAttention {
  static constexpr size_t heads = 3;
  static constexpr size_t rows = 37;
  static constexpr size_t width = 8;

  // The softmax goes along the keys, or else along the rows, which no tile can do alone.
  static Formula formula(bool is_along_keys) {
    Random random{34};
    std::vector<double> x(heads * rows * width);
    for (double& value : x) value = random.uniform();
    const size_t scores = heads * rows * rows;
    const std::vector<size_t> strides{rows * rows, is_along_keys ? rows : 1,
                                      is_along_keys ? 1 : rows};
    std::vector<Buffer> buffers{{x.size()}, {x.size(), Dtype::F32, x}, {scores}, {scores}};
    std::vector<ProgramStep> steps{
        step_of("dot", {heads, rows, rows},
                {{2, 0, 1, {rows * rows, rows, 1, 0}},
                 {1, 0, width, {rows * width, width, 0, 1}},
                 {1, 0, width, {rows * width, 0, width, 1}}}),
        step_of("softmax", {heads, rows}, {{3, 0, rows, strides}, {2, 0, rows, strides}}),
        step_of("dot", {heads, rows, width},
                {{0, 0, 1, {width, heads * width, 1, 0}},
                 {3, 0, rows, {rows * rows, rows, 0, 1}},
                 {1, 0, rows, {rows * width, 0, 1, width}}})};
    return Formula(
        {std::make_shared<Program>(rows, buffers, steps, "", TileAxis{rows, heads * width, width}),
         {}});
  }
};

TEST(Formula, OnlyWhatARowNeedsAloneIsDivided) {
  const Formula by_keys = SelfAttention::formula(true);
  const Formula by_rows = SelfAttention::formula(false);
  for (size_t step = 0; step < 3; ++step) {
    EXPECT_TRUE(by_keys.tiling->divides(by_keys.bound.program->steps[step]));
    EXPECT_EQ(by_rows.tiling->divides(by_rows.bound.program->steps[step]), step == 2);
  }
  EXPECT_EQ(by_keys.tiling->tile(2).buffers[2].size,
            SelfAttention::heads * 2 * SelfAttention::rows);
}

TEST(Formula, AnyRowsAreThoseOfTheWholeProgram) {
  const Timeline timeline;
  for (const bool is_along_keys : {true, false}) {
    const Formula op = SelfAttention::formula(is_along_keys);
    const Arithmetic exact;
    const std::vector<double> whole = Machine(op.bound, exact).run({});
    for (const RowRange rows : {RowRange{0, 37}, {0, 1}, {36, 37}, {5, 22}}) {
      for (const Products* products :
           {&scalar_products, static_cast<const Products*>(&openblas_products)}) {
        const Matrix part = op.formula({timeline, rows, {}, {2, products}});
        for (size_t i = 0; i < part.values.size(); ++i)
          ASSERT_NEAR(part.values[i], whole[rows.begin * part.cols + i], 1e-13);
      }
    }
    EXPECT_THROW(op.formula({timeline, {30, 38}, {}}), Error);
  }
}

TEST(Formula, TheLibraryMultipliesSheetsOfAnyStrides) {
  Random random{35};
  std::vector<double> values(400);
  for (double& value : values) value = random.uniform();
  const auto sheets_of = [](double* data, size_t rows, size_t cols) {
    return std::vector<Sheet>{{data, rows, cols, cols, 1},
                              {data, rows, cols, 1, rows + 2},
                              {data, rows, cols, 2 * cols, 2}};
  };
  for (const auto [m, n, k] :
       std::vector<std::array<size_t, 3>>{{5, 7, 9}, {1, 7, 9}, {5, 1, 9}, {5, 7, 1}}) {
    std::vector<Sheet> lefts = sheets_of(values.data(), m, k);
    lefts.push_back({values.data(), m, k, 1, 1});  // windows that overlap
    lefts.push_back({values.data(), m, k, 1, 0});
    std::vector<double> due(m * n);
    std::vector<double> made(200);
    for (const Sheet& left : lefts) {
      for (const Sheet& right : sheets_of(&values[200], n, k)) {
        scalar_products.multiply_sheets(left, right, {due.data(), m, n, n, 1});
        for (const Sheet& out : sheets_of(made.data(), m, n)) {
          openblas_products.multiply_sheets(left, right, out);
          for (size_t i = 0; i < due.size(); ++i) ASSERT_NEAR(out.at(i / n, i % n), due[i], 1e-13);
        }
      }
    }
  }
}

}  // namespace
}  // namespace lockstep::reference
