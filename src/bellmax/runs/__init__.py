"""Training runs: their arguments, their loop, and what they show and store."""
