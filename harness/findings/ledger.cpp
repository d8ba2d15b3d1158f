#include "harness/findings/ledger.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace lockstep {

void Ledger::owe(const std::string& subject, RowSet rows, const Timeline* stream) {
  if (!rows.empty()) owed_[subject] = {std::move(rows), stream != nullptr ? stream : &timeline_};
}

RowSet Ledger::still_owed(const std::string& subject) const {
  const auto entry = owed_.find(subject);
  return entry == owed_.end() ? RowSet() : entry->second.first;
}

bool Ledger::settle(const std::string& subject, const RowSet& rows) {
  const auto entry = owed_.extract(subject);
  if (!entry) return false;
  const auto& [owed, stream] = entry.mapped();
  const RowSet rest = owed.without(rows);
  owe(subject, rest, stream);
  return rest.size() < owed.size();
}

void Ledger::judged(const std::string& subject, const RowSet& rows) { settle(subject, rows); }

void Ledger::trust(const std::string& subject, const RowSet& rows, const std::string& words) {
  if (settle(subject, rows)) trust(words);
}

void Ledger::leave_gap(const std::string& subject, const RowSet& rows, const std::string& words) {
  if (settle(subject, rows)) leave_gap(words);
}

void Ledger::trust(const std::string& words) {
  if (std::ranges::count(trusted_, words) == 0) trusted_.push_back(words);
}

void Ledger::leave_gap(const std::string& words) {
  if (std::ranges::count(gaps_, words) == 0) gaps_.push_back(words);
}

std::vector<std::string> Ledger::gaps() const {
  std::vector<std::string> all = gaps_;
  if (owed_.empty()) return all;
  const auto& [subject, owed] = *owed_.begin();
  const RowInfo& row = (*owed.second)[owed.first.hull().begin];
  all.push_back(fmt::format("nothing judged {} at position {} of sequence {}, in step {}", subject,
                            row.position, row.sequence, row.step));
  return all;
}

std::string first_few(const std::vector<std::string>& names) {
  constexpr size_t most = 3;
  const auto shown = std::span(names).first(std::min(most, names.size()));
  return fmt::format("{}{}", fmt::join(shown, ", "),
                     names.size() > most ? fmt::format(" and {} more", names.size() - most) : "");
}

}  // namespace lockstep
