"""Concurrency and rate limits. A job takes its permits in `Limiter.acquire` just before it starts, or is blocked."""
