"""One attempt at one job. Start at `executor.py`. What follows a failure is in `outcomes.py` and `retries.py`."""
