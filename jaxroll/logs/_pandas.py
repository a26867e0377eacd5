"""pandas, imported on first use: a run that reads no log starts sooner without it."""

from etils import epy

with epy.lazy_imports():
    import pandas as pd

__all__ = ["pd"]
