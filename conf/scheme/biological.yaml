name: biological
