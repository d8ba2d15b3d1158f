#include <gtest/gtest.h>

#include "base/error.hpp"
#include "harness/commands/invariants.hpp"
#include "harness/commands/verify.hpp"
#include "harness/cublas/products.hpp"
#include "tests/support/fixtures.hpp"
#include "tests/support/on_device.hpp"

// Whole runs on a GPU. tests/engine/kernels_test.cpp has the kernels one by one.
namespace lockstep {
namespace {

using namespace fixtures;

RunSpec on_gpu(Precision precision, std::string_view cache = "f32") {
  RunSpec spec;
  spec.backend = BackendKind::Cuda;
  spec.options = {precision, 2};
  spec.cache = parse_cache(cache);
  if (spec.cache.mixed) spec.cache.mixed = {.window = 5, .threshold = 12, .group = 7};
  return spec;
}

void expect_pass(const reports::Verdict& verdict) {
  for (const reports::Finding& finding : verdict.findings)
    ADD_FAILURE() << finding.place.path() << " at " << finding.position << ": " << finding.ratio;
  EXPECT_EQ(verdict.outcome, reports::Outcome::Pass);
  EXPECT_EQ(verdict.warnings, std::vector<std::string>());
}

JudgeOptions quickly() {
  JudgeOptions options;
  options.products = &openblas_products;
  return options;
}

class CudaPrecision : public ::testing::TestWithParam<Precision> {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_A_GPU();
    if (const std::string why = cuda::why_not_in(GetParam()); !why.empty()) GTEST_SKIP() << why;
  }
};

// The steps reach tensor cores, both sizes of tile, cuBLAS and direct products.
TEST_P(CudaPrecision, VerifiesAtAnyHeadSize) {
  for (const size_t head_dim : {18, 64, 128, 264}) {
    SCOPED_TRACE(head_dim);
    expect_pass(verify(awkward_model(head_dim), on_gpu(GetParam()),
                       plan_job(some_tokens(131), 0, "70,37,12,6,4,1"), quickly(), {}));
  }
}

void expect_pass_and_placed_fault(const Model& model, RunSpec spec, int layer) {
  const Job job = plan_job(some_tokens(40), 0, "");
  expect_pass(verify(model, spec, job, quickly(), {}));
  spec.injections = {parse_injection(fmt::format("rope-pairing@{}", layer), model.config())};
  const reports::Verdict verdict = verify(model, spec, job, quickly(), {});
  ASSERT_FALSE(verdict.findings.empty());
  for (const reports::Finding& finding : verdict.findings) EXPECT_EQ(finding.place.layer, layer);
  EXPECT_EQ(verdict.findings[0].place.site, "q_rope");
  EXPECT_EQ(verdict.findings[0].cause.value().name, "rope-pairing");
}

TEST_P(CudaPrecision, PlacesAPlantedFault) {
  expect_pass_and_placed_fault(awkward_model(64), on_gpu(GetParam()), 1);
}

TEST_P(CudaPrecision, PlacesAPlantedFaultInStories) {
  const char* folder = std::getenv("LOCKSTEP_STORIES260K");
  if (folder == nullptr || *folder == '\0') GTEST_SKIP() << "set LOCKSTEP_STORIES260K to run this";
  expect_pass_and_placed_fault(Model(std::filesystem::path(folder) / "stories260K.gguf"),
                               on_gpu(GetParam()), 2);
}

TEST_P(CudaPrecision, VerifiesWithAnyCache) {
  for (const auto* cache : {"f16", "bf16", "q8_0", "q4_0", "mixed"}) {
    SCOPED_TRACE(cache);
    expect_pass(verify(awkward_model(64), on_gpu(GetParam(), cache),
                       plan_job(some_tokens(70), 0, "30,25,12,1"), quickly(), {}));
  }
}

// Every buffer has its exact size here, so a sanitizer sees a kernel that leaves one.
TEST_P(CudaPrecision, AttendsWithinItsBuffers) {
  constexpr size_t rows = 23;  // with three heads to a group, a whole tile and a part of one
  constexpr size_t slots = 131;
  Random random{13};
  for (const size_t head_dim : {64, 128}) {
    SCOPED_TRACE(head_dim);
    Floats q = normal_values(random, rows * 3 * head_dim, 1, GetParam());
    Floats k = normal_values(random, slots * head_dim, 1, GetParam());
    Floats v = normal_values(random, slots * head_dim, 1, GetParam());
    Floats out(q.size(), NAN);
    std::vector<engine::KeyRange> visible(rows);
    for (size_t row = 0; row < rows; ++row) visible[row].end = slots - rows + row + 1;
    OnDevice::run(engine::Attention{.queries = rows_of(q, 3 * head_dim),
                                    .keys = std::array{page_of(k, head_dim)},
                                    .values = std::array{page_of(v, head_dim)},
                                    .head_dim = head_dim,
                                    .kv_head_of = std::array<size_t, 3>{},
                                    .visible = visible,
                                    .scale = 0.125F,
                                    .out = rows_of(out, 3 * head_dim),
                                    .scores = {},
                                    .probs = {}},
                  GetParam());
    const std::array inputs = {matrix_of(q, 3 * head_dim, slots - rows), matrix_of(k, head_dim),
                               matrix_of(v, head_dim)};
    EXPECT_LT(score(reference::Attention{{3, 1, head_dim, 0.125}},
                    {timeline_of(slots), inputs[0].rows, {&inputs[0], &inputs[1], &inputs[2]}}, out,
                    on_gpu(GetParam()).numerics()),
              4);
  }
}

TEST_P(CudaPrecision, KeepsEveryInvariant) {
  for (const auto* cache : {"f32", "f16", "q4_0", "mixed"}) {
    SCOPED_TRACE(cache);
    const reports::Verdict verdict = check_invariants(awkward_model(64), on_gpu(GetParam(), cache),
                                                      plan_job(some_tokens(45), 0, ""), quickly());
    EXPECT_EQ(verdict.invariants.size(), 10);
    for (const auto& invariant : verdict.invariants)
      EXPECT_FALSE(invariant.first) << invariant.name;
  }
}

INSTANTIATE_TEST_SUITE_P(All, CudaPrecision,
                         ::testing::Values(Precision::F32, Precision::Tf32, Precision::F16,
                                           Precision::Bf16),
                         [](const auto& one) {
                           return std::string(lockstep::info(one.param).name);
                         });

// Each site is overwritten as soon as it is shown, and the sizes make the queue wrap and grow.
TEST(Cuda, SitesArriveInOrderAsTheyWere) {
  SKIP_WITHOUT_A_GPU();
  struct Counter final : engine::Observer {
    bool wants(Site /*site*/) const override { return true; }
    void observe(Site site, std::span<const float> values, size_t rows) override {
      EXPECT_EQ(site.layer, seen);
      EXPECT_EQ(values.size(), 1001 * rows);
      EXPECT_EQ(std::ranges::count(values, static_cast<float>(seen++)), values.size());
    }
    int seen = 0;
  } counter;
  const auto backend = cuda::make_backend({});
  const Floats ones(1001 * 1500, 1);
  const engine::Memory memory = backend->allocate(2 * ones.size());
  const engine::Rows both{memory.get(), 3000, 1001};
  const engine::Rows count = both.slice(0, 1500);
  backend->write(both.slice(1500, 1500), ones);
  Random random{5};
  for (int site = 0; site < 200; ++site) {
    const size_t rows = 1 + random.bits() % (site < 100 ? 3 : 15 * (site - 99));
    backend->show({SiteKind::LayerOut, site}, count.slice(0, rows), counter);
    backend->run({}, engine::Add{count, both.slice(1500, 1500), count});
  }
  backend->flush(counter);
  EXPECT_EQ(counter.seen, 200);
}

TEST(Cuda, TooLittleMemoryIsSaidPlainlyAndBreaksNothing) {
  SKIP_WITHOUT_A_GPU();
  const auto backend = cuda::make_backend({});
  try {
    backend->allocate(size_t{1} << 40);
    FAIL();
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find("too little memory"), std::string::npos);
  }
  EXPECT_EQ(backend->read({backend->allocate(1).get(), 1, 1})[0], 0);
}

TEST(Cuda, CublasProductsMatchScalarOnesForEveryType) {
  SKIP_WITHOUT_A_GPU();
  Random random{11};
  for (const WeightTypeInfo& type : backend_types) {
    const size_t cols = type.block_values == 1 ? 173 : 3 * type.block_values;
    const OwnedWeight weight(normal_values(random, 101 * cols), cols, type.type);
    const Matrix x = matrix_of(normal_values(random, 9 * cols), cols, 20);
    for (const bool squares : {false, true}) {
      Matrix scalar({22, 27}, 101);
      Matrix library = scalar;
      if (squares) {
        project_squares({}, x, *weight, scalar);
        project_squares({2, &cublas_products()}, x, *weight, library);
      } else {
        reference::scalar_products.project(x, *weight, 1, scalar);
        cublas_products().project(x, *weight, 2, library);
      }
      for (size_t i = 0; i < scalar.values.size(); ++i)
        ASSERT_NEAR(library.values[i], scalar.values[i], 1e-11) << type.name;
    }
  }
}

}  // namespace
}  // namespace lockstep
