# One of the four N-CARS sweeps of Kugele et al. 2020: the growth rate. Pass N-CARS with --data.
version: 3
spec: ../specs/rollout_ncars.yaml
space:
  backbone.growth: {low: 6, high: 18, step: 3}
objectives: {accuracy: max, ops: min}
search: {sampler: grid, finalists: false}
