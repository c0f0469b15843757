"""Networks as plain modules, and the Lightning modules that train them."""
