name: directional
column: irma_code
