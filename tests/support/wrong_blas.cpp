#include <cblas.h>
#include <dlfcn.h>

#include <cstdlib>
#include <string_view>

// Loaded before OpenBLAS, this makes the routine that WRONG_BLAS names leave out its last term.
namespace {

template <typename Function>
Function* real(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

blasint terms_for(std::string_view name, blasint terms) {
  const char* chosen = std::getenv("WRONG_BLAS");
  return chosen != nullptr && name == chosen ? terms - 1 : terms;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
void cblas_dgemm(CBLAS_ORDER order, CBLAS_TRANSPOSE a_form, CBLAS_TRANSPOSE b_form, blasint m,
                 blasint n, blasint k, double alpha, const double* a, blasint lda, const double* b,
                 blasint ldb, double beta, double* c, blasint ldc) {
  real<decltype(cblas_dgemm)>("cblas_dgemm")(order, a_form, b_form, m, n, terms_for("dgemm", k),
                                             alpha, a, lda, b, ldb, beta, c, ldc);
}

void cblas_sgemm(CBLAS_ORDER order, CBLAS_TRANSPOSE a_form, CBLAS_TRANSPOSE b_form, blasint m,
                 blasint n, blasint k, float alpha, const float* a, blasint lda, const float* b,
                 blasint ldb, float beta, float* c, blasint ldc) {
  real<decltype(cblas_sgemm)>("cblas_sgemm")(order, a_form, b_form, m, n, terms_for("sgemm", k),
                                             alpha, a, lda, b, ldb, beta, c, ldc);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
