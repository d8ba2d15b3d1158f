#include <cstdlib>

#include "base/files.hpp"
#include "base/named.hpp"
#include "tests/fuzz/targets.hpp"

// libFuzzer's entry points. LOCKSTEP_FUZZ_TARGET names the target, and the last argument the
// corpus.
namespace {

const lockstep::fuzz::Target* target = nullptr;

}  // namespace

extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  using namespace lockstep;
  const char* name = std::getenv("LOCKSTEP_FUZZ_TARGET");
  const std::span<const fuzz::Target> all = fuzz::targets();
  target = &require_named(all, name != nullptr ? name : "", "LOCKSTEP_FUZZ_TARGET");
  const std::filesystem::path corpus = (*argv)[*argc - 1];
  if (!std::filesystem::is_directory(corpus)) return 0;
  size_t count = 0;
  for (const std::string& seed : target->seeds())
    write_file(corpus / fmt::format("seed-{}", count++), seed);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  lockstep::fuzz::accepts(*target, {reinterpret_cast<const char*>(data), size});
  return 0;
}
