"""Tables of past decisions: reading them, learning from them, and estimating what a policy would have earned."""
