"""The parts of a model that classifies a frozen backbone's features by prototypes."""
