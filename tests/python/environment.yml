# The Python of `./run test-python` on the conda route. Its PyTorch is the LibTorch of ../../environment.yml.
name: deepshard-python-tests
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - numpy
  - pip
