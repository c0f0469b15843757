name: precomputed
file: ??? # A table of `image_id` and numbers.
standardised: true
