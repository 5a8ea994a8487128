"""Images, from a message's part to the pixels and placeholder tokens that the engine takes."""
