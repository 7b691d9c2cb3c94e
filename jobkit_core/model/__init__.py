"""A job as it is stored, its changes of state as pure functions, and the values that it is made of."""
