"""Small helpers that commands and apps share: files, optional extras, statistics."""
