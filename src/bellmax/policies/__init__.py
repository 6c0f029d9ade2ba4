"""Acting, exploring, saving and export. A policy needs neither its agent nor its environment."""
