"""Work on a user's archive: annotating, indexing, searching and curating it."""
