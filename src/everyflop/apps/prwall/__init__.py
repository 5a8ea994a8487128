"""A static page, feed and badge of one person's upstream pull requests. The command is its public surface."""
