"""Threads, event loops, group commit, backoff and fork safety."""
