"""Python environments, stepped in this process, in worker processes, or as an existing vector environment."""
