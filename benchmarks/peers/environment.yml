# PyTorch at the version that deepshard links, and the compiler that DeepSpeed's operators need.
name: deepshard-peers
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - gxx=14
  - ninja=1.13
  - numpy
  - pip
  - psutil
