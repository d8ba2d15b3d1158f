#pragma once

#include <memory>
#include <span>
#include <string>

struct XXH3_state_s;

namespace lockstep {

// XXH3, 64 bits, of bytes that arrive in parts.
class Checksum {
 public:
  Checksum();

  void add(std::span<const std::byte> bytes);
  // With its end, so that texts do not run into each other.
  void add(std::string_view text);
  std::string hex() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

std::string checksum_of_bytes(std::string_view bytes);

}  // namespace lockstep
