name: anatomical
