"""The report on a run, which is one HTML file that can be handed over."""
