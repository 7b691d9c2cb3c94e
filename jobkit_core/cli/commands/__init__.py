"""The commands of `jobkit`, which `cli/__init__.py` lists."""
