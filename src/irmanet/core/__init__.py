"""What every other package builds on: files, settings, the terminal, pages and users' plugins."""
