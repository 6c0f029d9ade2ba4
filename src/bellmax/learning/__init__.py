"""Everything around an agent's update that is the same for all agents."""
