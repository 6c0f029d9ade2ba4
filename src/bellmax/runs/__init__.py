"""A run: its arguments, its loop, and what it shows and stores."""
