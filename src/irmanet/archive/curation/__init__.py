"""Finding what is wrong in an archive, and what to label next, without a trained model."""
