channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  - clang-22
  - clang-tools=22
  - pytorch-cpu=2.13
  - llama.cpp=9222=cpu*
  - mesa-lavapipe
  - actionlint
  - shellcheck
