# One of the four N-CARS sweeps of Kugele et al. 2020: frames per sample. Pass N-CARS with --data.
version: 3
spec: ../specs/rollout_ncars.yaml
space:
  input.frames: {choice: [1, 2, 4, 8, 16]}
objectives: {accuracy: max, ops: min}
search: {sampler: grid, finalists: false}
