"""One folder for each library whose runs are served. Only that folder knows its ways."""
