"""A worker's threads. The fetcher claims jobs, the slot pool runs them, and the completer stores how they ended."""
