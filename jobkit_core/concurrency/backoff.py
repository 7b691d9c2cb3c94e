"""The one formula for waits that grow."""


def backoff(failures: int, first: float, longest: float, factor: float = 2) -> float:
    """The wait after so many failures in a row, counted from 1."""
    return min(longest, first * factor ** min(failures - 1, 100))
