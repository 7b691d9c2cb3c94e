"""Continuations and batches: when a job that waits for others may run, and how a batch ends."""
