name: biological
column: irma_code
