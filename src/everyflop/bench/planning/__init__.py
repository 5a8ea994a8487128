"""What a model needs, and the most that a GPU can make of it, from config.json alone."""
