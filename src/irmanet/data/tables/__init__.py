"""The tables that list images, labels, codes and features."""
