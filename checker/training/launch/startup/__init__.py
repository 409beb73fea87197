"""This folder comes first on a launched command's PYTHONPATH, so it holds `sitecustomize` alone."""
