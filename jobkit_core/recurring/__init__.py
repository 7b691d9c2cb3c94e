"""Schedules. `schedules.py` stores them, `ticks.py` decides when they fire, and `firing.py` makes their jobs."""
