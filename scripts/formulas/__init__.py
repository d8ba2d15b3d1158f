"""The formulas of scripts/formula_survey.py, with right and subtly wrong kernels for each."""

import os

os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
