"""Answers from your documents, with the quote that supports each, or a refusal. See docs/rag.md."""
