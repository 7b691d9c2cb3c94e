"""`jobkit worker`: a parent process that keeps worker processes running. Only those import the app."""
