"""Moved to `jobkit_core.api.options`."""

from jobkit_core.api.options import Rate as Rate
