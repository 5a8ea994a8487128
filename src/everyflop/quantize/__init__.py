"""Writing quantised checkpoints, and measuring what quantising cost."""
