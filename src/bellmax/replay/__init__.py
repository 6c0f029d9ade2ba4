"""One replay for transitions, n-step returns and sequences: they are windows of different lengths."""
