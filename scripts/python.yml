# The Python into which `./run` installs prepare/requirements.txt, on the conda route.
name: deepshard-python
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
