# One of the four N-CARS sweeps of Kugele et al. 2020: steps per frame. Pass N-CARS with --data.
# The ANN is trained once. To reuse a trained one, pass --set convert.run=DIRECTORY.
version: 3
spec: ../specs/rollout_ncars.yaml
space:
  convert.steps_per_frame: {low: 5, high: 35, step: 5}
objectives: {accuracy: max, ops: min}
search: {sampler: grid}
