name: dinokit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14 # FEniCSx and mpi4py have no conda-forge build for 3.15 yet
  # Left alone, the solver takes BLIS, which is 4 times slower on processors that it does not know.
  - libblas=*=*openblas
  - liblapack=*=*openblas
  # Generation
  - fenics-dolfinx=0.11
  - petsc4py
  - mpich
  - mpi4py
  - scikit-sparse>=0.5
  - numba
  - cxx-compiler
  # Datasets and training
  - h5py
  - scipy
  - safetensors
  - python-zlib-ng
  # Inference
  - arviz-stats
  - h5netcdf
  - netcdf4
  - meshio
  - openpyxl
  - pint
  - filelock
  # The command
  - typer
  - rich
  - pydantic
  - matplotlib-base
  - threadpoolctl
  # Examples, benchmarks and tests
  - python-gmsh
  - scikit-learn
  - pillow
  - pytest
  - pytest-xdist
  - hypothesis
  - ruff
  # The manual
  - sphinx
  - myst-parser
  - furo
  # Installing
  - setuptools
  - pip
  - pip:
      # PyTorch's own builds are the recent ones for this Python. What needs it follows it here.
      - torch
      - torchvision
      - lightning
      - transformers
      - accelerate
      - tokenizers
      - momo-opt
      - pytorch-optimizer
      - neuraloperator
      - timm
      - schedulefree
      - prodigyopt
      - onnx
      - onnxruntime
      - onnxscript
      - tensorboard
      - umbridge
      - vtk
      - jax
      - optax
      - mypy # conda-forge lags behind
