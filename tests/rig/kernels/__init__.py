"""Kernels that compute, in NumPy. They share no code with the references that they are checked against."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
