"""A model that reasons and then chooses, and a world to choose in. The reasoning and belief studies share these."""
