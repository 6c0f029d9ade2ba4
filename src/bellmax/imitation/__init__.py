"""Starting from a user's rule: by imitating it, or by learning a bounded correction to it."""
