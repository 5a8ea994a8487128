"""Models that give one vector for each text: for embedding, reranking and classifying."""
