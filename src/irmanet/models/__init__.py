"""Networks and their inputs, the index of embeddings, and the Annotator that joins them."""
