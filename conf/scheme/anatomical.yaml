name: anatomical
column: irma_code
