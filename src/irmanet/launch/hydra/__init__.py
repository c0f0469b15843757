"""All that composes configs, or stands in for Hydra's runtime."""
