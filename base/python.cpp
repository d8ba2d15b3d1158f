#include "base/python.hpp"

#include "base/child.hpp"
#include "base/error.hpp"
#include "base/files.hpp"
#include "base/mapped_file.hpp"

namespace lockstep {

std::string run_python(const PythonJob& job) {
  namespace fs = std::filesystem;
  const ScratchFolder scratch;
  for (const auto& [path, text] : python_sources()) {
    fs::create_directories((scratch.path() / "lockstep" / path).parent_path());
    write_file(scratch.path() / "lockstep" / path, text);
  }
  write_file(scratch.path() / "lockstep" / "__init__.py", "");
  write_file(scratch.path() / "__main__.py",
             fmt::format("from lockstep.{} import main\nmain()\n", job.module));
  const fs::path input = scratch.path() / "input";
  const fs::path output = scratch.path() / "output";
  write_file(input, job.input);

  const char* chosen = std::getenv("LOCKSTEP_PYTHON");
  const std::string python = chosen != nullptr && *chosen != '\0' ? chosen : "python3";
  std::vector<std::string> words{python, scratch.path()};
  words.insert(words.end(), job.arguments.begin(), job.arguments.end());
  words.insert(words.end(), {input, output});
  std::optional<Child> child;
  try {
    child.emplace(words, ".");
  } catch (const Error& error) {
    throw Error(
        "{}; install Python, run `pip install {}`, and name that Python in LOCKSTEP_PYTHON unless "
        "it is python3",
        error.what(), job.packages);
  }
  const auto end = child->wait(job.limit);
  if (!end) throw Error("{} gave no {} within {} s", python, job.result, job.limit.count());
  if (!fs::exists(output)) {
    throw Error("{} ended without a {}; it needs Python 3.10 and `pip install {}`", python,
                job.result, job.packages);
  }
  std::string text(MappedFile(output).text());
  if (end->was_killed || end->status != 0) throw Error("{}", text.substr(0, text.find('\n')));
  return text;
}

}  // namespace lockstep
