name: deepshard-linters
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang=22.1.0
  - clang-format=22.1.0
  - clang-tools=22.1.0
  - mypy=1.20.0
  - ruff=0.15.9
  - shellcheck=0.11.0
