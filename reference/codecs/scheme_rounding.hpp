#pragma once

#include "reference/codecs/coded_weight.hpp"
#include "reference/codecs/scheme.hpp"

namespace lockstep::reference {

// Quantises some rows that an engine has at once, and gives them their scales back. `ties` gets how
// far each value may be from where another correct engine puts it. Under an unknown rule the values
// stay as they are, and that is a whole step.
void round_by(const Scheme& scheme, RowRange rows, Matrix& values, Matrix& ties);

// The same for a matrix of weights. Its makeup has the ties.
CodedWeight rounded_by(const Scheme& scheme, const CodedWeight& weight);

}  // namespace lockstep::reference
