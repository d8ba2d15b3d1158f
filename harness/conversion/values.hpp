#pragma once

#include "harness/models/weight_fit.hpp"
#include "reference/ops/products.hpp"
#include "reports/model_comparison.hpp"

namespace lockstep {

struct Reason {
  std::string name;  // empty if none fits
  std::string detail;
};

// A tensor of a source (A) and of its conversion (B), with their rows in the same order.
class ValuePair {
 public:
  // How finely A and B are stored, and so what B may be off by, is read from `stored_a` and
  // `stored_b`. `offset` is as for WeightFit.
  ValuePair(reference::CodedWeight of_a, reference::CodedWeight of_b,
            const reference::CodedWeight& stored_a, const reference::CodedWeight& stored_b,
            double offset = 0);

  // Whether the first few hundred rows agree, or would with other values in place of A's and B's.
  bool sample_agrees() const { return sample_agrees(a, b); }
  bool sample_agrees(const reference::CodedWeight& as_a, const reference::CodedWeight& as_b) const;

  struct Result {
    double ratio = 0;  // error over limit
    std::optional<Reason> difference = {};

    void add_to(reports::ModelComparison& comparison, const std::string& tensor) const;
  };
  // Compares every value. `own_reason` is asked first why they differ.
  Result compare(const reference::Compute& compute,
                 const std::function<std::optional<Reason>()>& own_reason = {}) const;

  reference::CodedWeight a;
  reference::CodedWeight b;
  Fineness a_type;
  Fineness b_type;

 private:
  std::optional<Reason> reason_in_parts(const std::vector<size_t>& wrong_rows) const;

  double offset_;
};

}  // namespace lockstep
