"""What every worker does beside running jobs. Each step is bounded and may be repeated, so none needs a leader."""
