"""Looking for a rare reward, with a novelty bonus and noise that is correlated in time."""
