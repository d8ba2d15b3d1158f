#pragma once

#include "reference/ops/call.hpp"
#include "reference/programs/primitives.hpp"

// Ops that give integers, or that pick by them.
namespace lockstep::reference {

// What a run was fed.
struct Given {
  static inline const Signature signature{"given", {}};

  // The last is the position that a row's sequence has reached at the end of the row's step.
  enum class What { Tokens, Positions, LastPositions };
  What what = What::Tokens;

  Matrix formula(const Call& call) const {
    return call.by_row(1, [&](size_t row, std::span<double> y) {
      const RowInfo& own = call.timeline[row];
      size_t last = what == What::LastPositions ? call.timeline.step_of(row).end - 1 : row;
      while (call.timeline[last].sequence != own.sequence) --last;
      y[0] = what == What::Tokens ? own.token : call.timeline[last].position;
    });
  }

  static Operands operands() { return {}; }
  static bool is_exact() { return true; }
};

// table[id] for each of a row's ids, or NaN for one that is out of range
struct Lookup {
  static inline const Signature signature{"lookup", {{"ids"}}, OpKind::Table};

  CodedWeight table;

  Matrix formula(const Call& call) const {
    const Matrix& ids = call.input(0);
    return call.by_row(ids.cols * table.cols, [&](size_t row, std::span<double> y) {
      std::ranges::fill(y, NAN);
      for (size_t slot = 0; slot < ids.cols; ++slot) {
        if (const size_t id = place_of(ids[row][slot], table.rows); id < table.rows)
          std::ranges::copy(table.row(id), &y[slot * table.cols]);
      }
    });
  }

  Operands operands() const { return {.table = &table}; }
};

// The indices of the `count` highest scores
struct Choose {
  static inline const Signature signature{"choose", {{"scores"}}, OpKind::Choice};

  size_t count = 1;

  Matrix formula(const Call& call) const {
    return call.by_row(count, [&](size_t row, std::span<double> y) {
      std::vector scores(call.input(0)[row].begin(), call.input(0)[row].end());
      write_top_indices({scores.data(), 1, scores.size()}, {y.data(), 1, count});
    });
  }

  Operands operands() const { return {{{"count", count}}}; }
};

// matrices[id] x, for each of a row's ids and its own stretch of x. This is how experts multiply.
struct IndexedLinear {
  static inline const Signature signature{"indexed_linear", {{"x"}, {"ids"}}, OpKind::Experts};

  CodedWeight matrices;  // one below the other
  size_t outputs = 0;    // of each

  size_t count() const { return matrices.rows / outputs; }

  Matrix formula(const Call& call) const {
    return by_matrix(call, [&](const Matrix& x, const CodedWeight& weight, Matrix& y) {
      call.compute.products->project(x, weight, call.compute.threads, y);
    });
  }

  // Calls multiply(x, weight, y) once for each matrix, with all the stretches that chose it.
  template <typename Multiply>
  Matrix by_matrix(const Call& call, const Multiply& multiply) const {
    const Matrix& ids = call.input(1);
    std::map<size_t, std::vector<std::pair<size_t, size_t>>> users;  // rows and slots, by id
    for (size_t row = call.rows.begin; row < call.rows.end; ++row) {
      for (size_t slot = 0; slot < ids.cols; ++slot)
        users[place_of(ids[row][slot], count())].emplace_back(row, slot);
    }
    users.erase(count());
    Matrix result(call.rows, ids.cols * outputs);
    std::ranges::fill(result.values, NAN);
    for (const auto& [id, places] : users) {
      Matrix x({0, places.size()}, matrices.cols);
      for (size_t i = 0; i < places.size(); ++i)
        std::copy_n(&call.input(0)[places[i].first][places[i].second * x.cols], x.cols, &x[i][0]);
      Matrix y(x.rows, outputs);
      multiply(x, matrices.part({id * outputs, (id + 1) * outputs}), y);
      for (size_t i = 0; i < places.size(); ++i)
        std::ranges::copy(y[i], &result[places[i].first][places[i].second * outputs]);
    }
    return result;
  }

  Operands operands() const { return {{{"outputs", outputs}}}; }
};

}  // namespace lockstep::reference
