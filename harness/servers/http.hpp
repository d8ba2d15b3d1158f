#pragma once

#include <atomic>
#include <chrono>

#include "base/json_file.hpp"

namespace lockstep::servers {

struct HttpReply {
  long status = 0;
  std::string body;
  std::string software = {};  // the Server header
  std::chrono::seconds retry_after{0};

  bool is_ok() const { return status == 200; }
};

// Talks to one server, as a guest: within limits on the number, size and time of its requests, and
// with the key of LOCKSTEP_API_KEY for that host alone. Several threads may share it.
class Http {
 public:
  // The URL may end in /v1. `limit` is for each request.
  Http(const std::string& url, std::chrono::seconds limit);

  // A GET without a body. It waits and tries again while the server says that it is busy, and
  // throws unless some whole reply comes.
  HttpReply send(const std::string& path, const Json& body = {});
  // The same as a JSON object, which is empty if the server has no such thing.
  Json object_at(const std::string& path, const Json& body = {});
  // Whether it listens and has finished loading.
  bool is_up() const;

  const std::string& url() const { return root_; }
  bool is_on_this_machine() const { return is_loopback_; }
  // The server's own words for a report: short, on one line, and without the key.
  std::string quoted(std::string_view words) const;
  // "status 400: ..."
  std::string refusal_in(const HttpReply& reply) const;

 private:
  HttpReply exchange(const std::string& path, const Json& body, std::chrono::seconds limit) const;

  std::string root_;
  bool is_loopback_ = false;
  std::string key_;
  std::chrono::seconds limit_;
  std::atomic<size_t> requests_ = 0;
  std::atomic<std::chrono::steady_clock::time_point> quiet_until_ = {};
};

// Null unless one of these JSON pointers leads to something.
const Json& first_at(const Json& json, std::initializer_list<const char*> pointers);

}  // namespace lockstep::servers
