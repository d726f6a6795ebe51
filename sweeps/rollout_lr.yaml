# One of the four N-CARS sweeps of Kugele et al. 2020: the learning rate. Pass N-CARS with --data.
version: 3
spec: ../specs/rollout_ncars.yaml
space:
  train.lr: {choice: [0.00022, 0.00046, 0.001, 0.0022, 0.0046]}
objectives: {accuracy: max, ops: min}
search: {sampler: grid, finalists: false}
