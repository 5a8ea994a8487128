"""Several processes that run one model: starting, joining and watching them, and keeping them in step."""
