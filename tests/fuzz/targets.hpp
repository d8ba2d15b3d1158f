#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

// One target for each parser. libFuzzer drives them, and so does a seeded test.
namespace lockstep::fuzz {

struct Target {
  std::string_view name;
  // Reads the bytes as a user's file, and uses what they held. Throws if it refuses them.
  void (*run)(std::string_view bytes);
  // Inputs that it accepts.
  std::vector<std::string> (*seeds)();
};

std::span<const Target> targets();

// Whether the target took the bytes. A refusal must be an error that names a cause, so a failure to
// allocate or a broken precondition of the library goes on to the caller.
bool accepts(const Target& target, std::string_view bytes);

}  // namespace lockstep::fuzz
