name: technical
column: irma_code
