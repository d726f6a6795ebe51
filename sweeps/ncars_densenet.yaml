# Tunes the training configuration of the baseline for sweeps/ncars.yaml. Pass N-CARS with --data.
version: 3
spec: ../specs/ncars_densenet.yaml
set: {data.limit: 4500, train.epochs: 4}
space:
  train.lr: {low: 2e-3, high: 3e-2, log: true}
  train.initial_rate: {choice: [0.02, 0.05]}
  train.penalties.activity: {choice: [0, 0.1, 1]}
  train.penalties.bandwidth: {choice: [0, 0.1, 1]}
objectives: {accuracy: max}
search: {trials: 10, startup: 6, finalists: false, test_finalists: false}
