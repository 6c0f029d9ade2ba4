"""Learning to reach goals with hindsight."""
