#pragma once

#include <vector>

#include "model/weight.hpp"
#include "reference/tensor/matrix.hpp"

namespace lockstep::reference {

double f16_value(uint16_t bits);

// The exact values of a weight's rows.
Matrix dequantize(const Weight& weight, RowRange rows);
std::vector<double> dequantize_row(const Weight& weight, size_t row);

}  // namespace lockstep::reference
