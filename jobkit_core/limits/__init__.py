"""Concurrency and rate limits across workers. `execution/admission.py` asks here before a job starts."""
