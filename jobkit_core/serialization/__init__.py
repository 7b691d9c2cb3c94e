"""Records, results and headers to stored text and back."""
