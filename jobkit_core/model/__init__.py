"""A job as it is stored, its states, and every change of state as a pure function."""
