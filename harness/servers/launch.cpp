#include "harness/servers/launch.hpp"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <thread>

namespace lockstep::servers {
namespace {

using namespace std::chrono_literals;

int free_port() {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t size = sizeof address;
  auto* any = reinterpret_cast<sockaddr*>(&address);
  const int probe = socket(AF_INET, SOCK_STREAM, 0);
  const bool is_bound =
      probe >= 0 && bind(probe, any, size) == 0 && getsockname(probe, any, &size) == 0;
  if (probe >= 0) close(probe);
  if (!is_bound) throw Error("there is no free port on 127.0.0.1");
  return ntohs(address.sin_port);
}

std::vector<std::string> words_of(const Target& target, const AnyModel& model, int port) {
  std::vector<std::string> variables{
      fmt::format("LOCKSTEP_MODEL={}", std::filesystem::absolute(model.path()).string()),
      fmt::format("LOCKSTEP_ADAPTER={}", model.adapter_path().string()),
      fmt::format("LOCKSTEP_PORT={}", port)};
  variables.insert(variables.end(), target.variables.begin(), target.variables.end());
  return in_a_shell(target.command, std::move(variables));
}

}  // namespace

LaunchedServer::LaunchedServer(const Target& target, const AnyModel& model)
    : port_(free_port()),
      http_(fmt::format("http://127.0.0.1:{}", port_), target.limit),
      child_(words_of(target, model, port_), target.folder, scratch_.path() / "log") {
  const auto deadline = std::chrono::steady_clock::now() + target.limit;
  while (!http_.is_up()) {
    if (child_.wait(0s))
      throw Error("the --serve command never answered on LOCKSTEP_PORT{}", how_it_ended());
    if (std::chrono::steady_clock::now() > deadline)
      throw Error(
          "the --serve command did not answer on LOCKSTEP_PORT within {} s; --timeout gives it "
          "longer",
          target.limit.count());
    std::this_thread::sleep_for(50ms);
  }
}

std::string LaunchedServer::how_it_ended() const {
  constexpr size_t last_bytes = 4096;
  const auto end = child_.wait(0s);
  if (!end) return "";
  const MappedFile log(scratch_.path() / "log");
  const auto lines =
      split(log.text().substr(log.text().size() - std::min(log.text().size(), last_bytes)), "\r\n");
  std::string words =
      fmt::format("; it {} {}", end->was_killed ? "was killed by signal" : "ended with exit status",
                  end->status);
  for (const std::string_view line : std::span(lines).last(std::min<size_t>(lines.size(), 3)))
    words += " | " + http_.quoted(line);
  return words;
}

}  // namespace lockstep::servers
