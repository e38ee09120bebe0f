# hIPPYlib needs legacy FEniCS, which cannot share an environment with FEniCSx.
name: dinokit-hippylib
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - fenics-dolfin=2019.1.0
  - mpich
  - mpi4py
  - scipy
  - h5py
  - h5netcdf
  - matplotlib-base
  - typer
  - rich
  - pydantic
  - threadpoolctl
  - safetensors
  - python-zlib-ng
  - pytest
  - setuptools<80
  - pip
  - pip:
      - hippylib==3.2.0
