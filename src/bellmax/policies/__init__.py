"""Acting, exploring and saving. A policy needs neither its agent nor its environment."""
