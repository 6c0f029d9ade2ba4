"""The networks that choose actions. Each is a trunk with a rule that turns its features into an action."""
