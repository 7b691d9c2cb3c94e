"""Continuations and batches. `conditions.py` and `batches.py` have the rules, and `settling.py` applies them."""
