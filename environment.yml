# The build's dependencies. `./run` creates this environment when micromamba, mamba or conda is on PATH.
name: deepshard
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libtorch=2.14.1=cpu_mkl*
  - openmpi=5.0.11
  - nlohmann_json=3.12.0
  - cli11=2.6.2
  - fmt=12.1
  - pcre2=10.47
  - rapidjson=1.1.0
  - gtest=1.17.0
  - gxx=14
  - cmake=4.2
  - ninja=1.13
  - ccache=4.13
