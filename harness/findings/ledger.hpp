#pragma once

#include <map>
#include <string>

#include "harness/trace/row_set.hpp"
#include "reference/tensor/timeline.hpp"

namespace lockstep {

// All that a pass answers for. An entry is opened before anything is judged, and is a gap until it
// has been judged or expressly taken on trust. So what nobody thought of fails to pass.
class Ledger {
 public:
  explicit Ledger(const Timeline& timeline) : timeline_(timeline) {}

  // `subject` names the entry, and completes "nothing judged ...". The rows are of the main stream,
  // unless another is given.
  void owe(const std::string& subject, RowSet rows, const Timeline* stream = nullptr);
  RowSet still_owed(const std::string& subject) const;

  // These settle the rows that are still owed. `words` are kept only if there are any.
  void judged(const std::string& subject, const RowSet& rows);
  void trust(const std::string& subject, const RowSet& rows, const std::string& words);
  void leave_gap(const std::string& subject, const RowSet& rows, const std::string& words);

  // For what concerns the whole run.
  void trust(const std::string& words);
  void leave_gap(const std::string& words);

  const std::vector<std::string>& trusted() const { return trusted_; }
  // Those that were left, and then the first entry that nothing settled.
  std::vector<std::string> gaps() const;

 private:
  bool settle(const std::string& subject, const RowSet& rows);

  const Timeline& timeline_;
  std::map<std::string, std::pair<RowSet, const Timeline*>> owed_;
  std::vector<std::string> trusted_;
  std::vector<std::string> gaps_;
};

// "a, b, c and 4 more"
std::string first_few(const std::vector<std::string>& names);

}  // namespace lockstep
