"""A job as it is stored, every change of its state as a pure function, and the values that it is made of."""
