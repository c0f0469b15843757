name: tpe
seed: 0
n_startup_trials: 5 # Drawn at random, before the results steer the search.
