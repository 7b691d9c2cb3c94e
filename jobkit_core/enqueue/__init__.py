"""From a record to a stored job: `enqueuer.py`, then `creator.py`. `transactional.py` is what `session=` does."""
