# conda supplies Python, and pip installs the rest from pyproject.toml at the versions in requirements.lock.
# pip's torch for Linux is a CUDA build wherever it is installed, whereas conda would pick a CPU build on a
# login node that has no GPU.
name: largebatch
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint requirements.lock
      - --editable .[detection]
