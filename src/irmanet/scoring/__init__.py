"""From a model and labelled images to figures."""
