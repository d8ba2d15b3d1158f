#include <gtest/gtest.h>

#include "base/files.hpp"
#include "base/mapped_file.hpp"
#include "harness/options/option.hpp"

namespace lockstep {
namespace {

// With LOCKSTEP_UPDATE_MANUAL=1 it rewrites the table instead.
TEST(Options, TheManualHasTheTable) {
  const auto file = std::filesystem::path(LOCKSTEP_SOURCE_DIR) / "docs/commands.md";
  const std::string text(MappedFile(file).text());
  const std::string due = text.substr(0, text.find("| option |")) + options_as_markdown();
  if (std::getenv("LOCKSTEP_UPDATE_MANUAL") != nullptr) return write_file(file, due);
  EXPECT_EQ(text, due);
}

}  // namespace
}  // namespace lockstep
