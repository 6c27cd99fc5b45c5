"""The nouns that need no model, and the files that they are stored in."""
