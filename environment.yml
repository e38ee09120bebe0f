name: dinokit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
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
  - pytorch>=2.11
  - safetensors
  # Inference
  - arviz-stats
  - meshio
  # The command
  - typer
  - rich
  - pydantic
  - matplotlib-base
  - threadpoolctl
  # Examples, benchmarks and tests
  - python-gmsh
  - vtk-base
  - scikit-learn
  - torchvision
  - pillow
  - tokenizers
  - filelock
  - lightning
  - transformers
  - accelerate
  - pytest
  - pytest-xdist
  - hypothesis
  - ruff
  - mypy
  # The manual
  - sphinx
  - myst-parser
  - furo
  # Installing
  - setuptools
  - pip
  - pip:
      - momo-opt
      - pytorch-optimizer
      # conda-forge's builds of these need another protobuf than PyTorch does.
      - onnx
      - onnxruntime
      - onnxscript
      - tensorboard
