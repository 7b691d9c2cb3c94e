"""From a record to a stored job. `transactional.py` is what `session=` does."""
