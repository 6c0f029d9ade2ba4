"""Search: using the simulator again when deciding, with a policy or a rule as the guide."""
