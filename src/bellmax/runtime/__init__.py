"""The two operations, collect and learn, and what a run needs around them."""
