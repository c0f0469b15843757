"""A model at work on many files: annotating, indexing and searching them, and keeping what is done."""
