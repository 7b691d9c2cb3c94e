"""Threads, event loops, group commit and fork safety."""
