name: irma
column: irma_code
